"""The choice of what runs for a normalisation that has not been tuned."""

from typing import Any

from tuner import Device, Instance
from tuner.core.target import TORCH
from tuner.instances.normalization.defaults import suited_family
from tuner.instances.normalization.views import view_of
from tuner.targets.operation.target import OperationTarget


class NormalizationTarget(OperationTarget):
    def default(self, problem: Any, device: Device) -> Instance:
        suited = (
            instance
            for instance in self.family_defaults(problem, device)
            if instance.family == suited_family(problem, device)
        )
        return next(suited, None) or super().default(problem, device)

    def unmeasured(self, problem: Any, instance: Instance, device: Device) -> Instance:
        """Choose torch for an untuned layer or RMS norm on a GPU in the two cases where torch is faster.

        torch first copies rows whose elements are not adjacent, and it reads long rows fewer times than the backward
        pass of `split`.
        """
        if not device.is_gpu or problem.num_groups:
            return instance
        view = view_of(problem)
        is_scattered = any(view.k.strides[name][-1] > 1 for name in ("x", "dy") if name in view.inputs)
        reads_thrice = instance.family == "split" and "dy" in view.inputs and problem.rows >= device.processors
        return TORCH if is_scattered or reads_thrice else instance
