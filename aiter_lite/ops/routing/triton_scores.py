"""The routing maths in Triton, as in kernels/routing/scores.h and kernels/common/functions.h."""

import triton
import triton.language as tl

from aiter_lite.backends.triton_math import LARGEST, at_most, finite, without_nan
from aiter_lite.core import arguments

SMALLEST_NORMAL = tl.constexpr(arguments.SMALLEST_NORMAL)
UNIT = tl.constexpr(2.0**20)  # 1024 of them fit an int32


@triton.jit
def scores_of(x: tl.tensor, row_max: tl.tensor, factor: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """`row_max` and `factor` are a softmax's."""
    if SCORE != "identity":
        x = at_most(without_nan(x), LARGEST)
    if SCORE == "softmax":
        x = tl.exp(x - row_max) * factor
    elif SCORE == "sigmoid":
        x = sigmoid(x)
    elif SCORE == "sqrtsoftplus":
        x = _sqrt_softplus(x)
    return x


@triton.jit
def softmax_of(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's maximum and factor. The sum is in fixed point, since `tl.sum`'s order changes with the alignment."""
    x = at_most(without_nan(x), LARGEST)
    row_max = finite(tl.max(x, 1))[:, None]
    terms = tl.exp(x - row_max) * UNIT
    high = terms.to(tl.int32)
    low = ((terms - high.to(tl.float32)) * UNIT).to(tl.int32)
    total = (tl.sum(high, 1).to(tl.float32) + tl.sum(low, 1).to(tl.float32) * (1 / UNIT)) * (1 / UNIT)
    return row_max, _normalizer(total[:, None])


@triton.jit
def weights_of(
    scores: tl.tensor, scale: tl.tensor, K: tl.constexpr, SCORE: tl.constexpr, RENORMALIZE: tl.constexpr
) -> tl.tensor:
    """The K scores are added one by one, so that no layout changes the order."""
    if RENORMALIZE:
        total = tl.zeros([scores.shape[0], 1], tl.float32)
        for rank in tl.static_range(K):
            total += tl.sum(tl.where(tl.arange(0, scores.shape[1])[None, :] == rank, scores, 0.0), 1)[:, None]
        if SCORE == "identity":
            scores = tl.div_rn(scores, tl.where(total > 0, total, 1.0))
        else:
            scores *= _normalizer(total)
    weights = scores * scale
    if SCORE != "identity":
        weights = finite(weights)
    return weights


@triton.jit
def _normalizer(total: tl.tensor) -> tl.tensor:
    """The factor that makes scores add up to one. A subnormal sum has no finite one, and counts as zero."""
    return tl.where(total >= SMALLEST_NORMAL, 1 / total, 0.0)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap). NaN and -inf stay. Near zero the exponential form would cancel."""
    z = tl.div_rn(x, tl.full(x.shape, cap, tl.float32))
    square = z * z
    tanh_over_z = ((-0.000358451827 * square + 0.00230136397) * square - 0.00794610567) * square + 0.0214866567
    tanh_over_z = (((tanh_over_z * square - 0.0538798012) * square + 0.133323446) * square - 0.333332956) * square + 1
    far = cap - 2 * sigmoid(-2 * tl.abs(z)) * cap
    return tl.where(x >= -LARGEST, tl.where(square < 1, x * tanh_over_z, tl.where(x < 0, -far, far)), x)


@triton.jit
def _sqrt_softplus(x: tl.tensor) -> tl.tensor:
    """A negative x never forms the logarithm itself, which would underflow long before its root does."""
    root = tl.exp(-0.5 * tl.abs(x))
    z = root * root
    log1p_over_z = (((0.0053648185 * z - 0.0300657693) * z + 0.0792044997) * z - 0.137537986) * z + 0.191536531
    log1p_over_z = (((log1p_over_z * z - 0.248571634) * z + 0.33321324) * z - 0.499996483) * z + 1
    return tl.sqrt(tl.where(x < 0, log1p_over_z, z * log1p_over_z + x)) * tl.where(x < 0, root, 1.0)
