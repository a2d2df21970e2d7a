"""The gradient of a 2-D convolution's weights, the matrix product for which CK uses `Merge_v4_no_carry`."""

from tuner import Operation
from tuner.instances.conv2d_bwd_weight.direct import DEPTHWISE, GROUPED
from tuner.instances.conv2d_bwd_weight.gemm import GEMM
from tuner.instances.conv2d_bwd_weight.packed import PACKED
from tuner.instances.conv2d_bwd_weight.problem import ConvProblem, allows_tf32, arithmetic, eager, reference, tolerance

OPERATION = Operation(
    name="conv2d_bwd_weight",
    problem=ConvProblem,
    reference=reference,
    eager=eager,
    eager_rounds=True,  # cuDNN may choose Winograd's algorithm, or an FFT
    tolerance=tolerance,
    arithmetic=arithmetic,
    settings=allows_tf32,
    families=[DEPTHWISE, GROUPED, PACKED, GEMM],
)
