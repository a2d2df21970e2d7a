"""Layer, RMS and group norm, modelled on CK's normalisation. One set of kernels serves all three."""

from tuner import Operation
from tuner.instances.normalization import backward, forward, in_torch
from tuner.instances.normalization.backward_problem import BackwardProblem
from tuner.instances.normalization.forward_problems import (
    ForwardProblem,
    GroupNormProblem,
    LayerNormProblem,
    RMSNormProblem,
    in_autocast,
)


def _forward(name: str, problem: type[ForwardProblem]) -> Operation:
    return Operation(
        name=name,
        problem=problem,
        reference=in_torch.forward_reference,
        eager=in_torch.forward_eager,
        settings=in_autocast,
        families=[forward.ROWS, forward.SPLIT, forward.LOOPS, forward.EXCHANGE],
    )


LAYER_NORM = _forward("layer_norm", LayerNormProblem)
RMS_NORM = _forward("rms_norm", RMSNormProblem)
GROUP_NORM = _forward("group_norm", GroupNormProblem)
BACKWARD = Operation(
    name="norm_bwd",
    problem=BackwardProblem,
    reference=in_torch.backward_reference,
    eager=in_torch.backward_eager,
    families=[backward.ROWS, backward.SPLIT],
)
