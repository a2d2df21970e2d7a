"""Fusion of a SiLU into the `GroupNorm` whose output only that SiLU reads."""

import itertools
from collections import Counter
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.nn import functional

from tuner.instances.normalization.layers import GroupNorm

_ENDING_IN_SILU = ("Encoder", "Decoder", "UNet2DModel", "UNet2DConditionModel")  # conv_norm_out, then conv_act
_DIFFUSERS = ("diffusers.models.resnet", "diffusers.models.autoencoders.vae", "diffusers.models.unets.unet_2d")


class EmbeddingSiLU(nn.Module):
    """The replacement for a resnet block's shared SiLU once it is fused into the block's norms.

    It still applies SiLU to the time embedding, and passes images through unchanged.
    """

    def forward(self, x: Tensor) -> Tensor:
        return x if x.dim() == 4 else functional.silu(x)


def fuse_activations(model: nn.Module) -> None:
    """Fuse each SiLU of the model into the `GroupNorm` layers before it, in place.

    A SiLU is fused only if its parent's `forward` is known, and no hook or second parent could see the difference.
    """
    parents = list(model.modules())
    uses = Counter(id(child) for parent in parents for child in parent._modules.values())

    def is_free(norm: Any) -> TypeGuard[GroupNorm]:
        return type(norm) is GroupNorm and not norm.activation and uses[id(norm)] == 1 and _is_untouched(norm)

    for parent in parents:
        for norms, name, replacement in _pairs(parent):
            silu = parent._modules.get(name)
            if type(silu) is nn.SiLU and _is_untouched(silu) and all(map(is_free, norms)):
                for norm in norms:
                    norm.activation = "silu"
                parent._modules[name] = replacement().train(silu.training)


def _pairs(parent: Any) -> list[tuple[list[Any], str, type[nn.Module]]]:
    """List the candidates for fusion in `parent`, as (norms, name of the only child that reads them, replacement)."""
    kind, children = type(parent), parent._modules
    if "forward" in vars(parent):
        return []
    if kind.forward is nn.Sequential.forward:
        return [([children[first]], second, nn.Identity) for first, second in itertools.pairwise(children)]
    name = kind.__name__ if kind.__module__.startswith(_DIFFUSERS) else ""
    if name in _ENDING_IN_SILU:
        return [([children.get("conv_norm_out")], "conv_act", nn.Identity)]
    # Scale_shift runs between the norm and the SiLU.
    if name == "ResnetBlock2D" and parent.time_embedding_norm != "scale_shift":
        return [([children.get("norm1"), children.get("norm2")], "nonlinearity", EmbeddingSiLU)]
    return []


def _is_untouched(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return not any(hooks) and "forward" not in vars(module)
