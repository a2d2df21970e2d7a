"""Distances between all rows of two matrices, after cuML's `ThreadL1NormAdd`."""

from tuner import Operation
from tuner.instances.pairwise_distance.families import PLAIN, STAGED
from tuner.instances.pairwise_distance.problem import DistanceProblem, arithmetic, eager, reference

OPERATION = Operation(
    name="pairwise_distance",
    problem=DistanceProblem,
    reference=reference,
    eager=eager,
    arithmetic=arithmetic,
    families=[STAGED, PLAIN],
)
