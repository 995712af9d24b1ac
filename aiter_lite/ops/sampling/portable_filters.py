"""Filtering and drawing in plain torch, with the integer masses of kernels/sampling/rules.h.

Sums of masses are held less one, since 2^24 equal tokens weigh 2^63.
"""

import math

import torch
from torch import Tensor

from aiter_lite.backends.portable import keys_of
from aiter_lite.core.arguments import LARGEST_FLOAT32, SMALLEST_NORMAL
from aiter_lite.ops.sampling.options import ORDERS
from aiter_lite.ops.sampling.portable_rows import Rows, integers

BEST_MASS = 2**39
MAX_FACTOR = float.fromhex("0x1.6p127")


class Softmax:
    """Of float32 rows without NaN. A temperature of 0 counts as 1."""

    def __init__(self, x: Tensor, temperature: Tensor) -> None:
        self.x, self.max = x, x.amax(1, keepdim=True)
        self.factor = (2 * (1 / temperature.masked_fill(temperature == 0, 1.0))).clamp(max=MAX_FACTOR)

    def exponents(self, x: Tensor) -> Tensor:
        """(x - max) / temperature. Halving first keeps the difference finite."""
        return (x.clamp(max=LARGEST_FLOAT32) / 2 - self.max.clamp(-LARGEST_FLOAT32, LARGEST_FLOAT32) / 2) * self.factor

    def total(self) -> Tensor:
        return _masses(self.exponents(self.x).exp()).sum(1, keepdim=True)

    def logprobs(self, tokens: Tensor, total: Tensor) -> Tensor:
        """Only a logit of -inf gets -inf."""
        x, log_total = self.x.gather(1, tokens), ((total - (BEST_MASS - 1)).float() / BEST_MASS).log1p()
        return (self.exponents(x).clamp(min=-LARGEST_FLOAT32) - log_total).where(x > -math.inf, -math.inf)


class Filtered:
    """Each row's candidates in the order of the draw, and the place of the last that the filters keep.

    That order is best first if the row has a filter, and else by index. A row whose slot is out of range is empty.
    """

    def __init__(self, x: Tensor, rows: Rows) -> None:
        args, columns = rows.args, x.shape[1]
        x = x if args.slots is None else x.masked_fill(rows.slot < 0, -math.inf)
        temperature, top_p, min_p = map(rows.real, ("temperature", "top_p", "min_p"))
        top_k = integers(args.top_k, rows.slot).masked_fill(temperature == 0, 1)
        top_k = top_k.masked_fill(top_k < 1, columns)
        unfiltered = (top_k >= columns) & (top_p == 1) & (min_p == 0)

        self.softmax, self.tokens = Softmax(x, temperature), _candidates(x, rows, unfiltered)
        self.places = torch.arange(self.tokens.shape[1], device=x.device)
        values = x.gather(1, self.tokens)
        self.alive = (values > -math.inf) & (self.places < top_k)
        exponents = self.softmax.exponents(values).where(self.alive, -math.inf)
        self.weights = exponents.exp()
        self.running = _masses(self.weights).cumsum(1)

        last = (self.places * (self.alive & (exponents >= min_p.log()))).amax(1, keepdim=True)
        if args.order == ORDERS["sglang"]:
            mass = self.softmax.total()
        else:
            mass = self.running.gather(1, last) if args.order == ORDERS["vllm"] else self.running[:, -1:]
        fraction = (top_p * 2.0**62).long()
        # float32 may have rounded it up, and 0.3 should keep three of ten equals.
        nucleus = _reach(self.running, mass, fraction - (fraction >> 24))
        self.last = torch.where(top_p < 1, last.minimum(nucleus), last)
        self.total = self.running.gather(1, self.last)

    def kept(self) -> Tensor:
        return self._by_token(self.alive)

    def probabilities(self) -> Tensor:
        return self._by_token(self.weights / (self.total.float() / BEST_MASS).clamp(min=1))

    def draw(self, fraction: Tensor) -> Tensor:
        """With nothing above -inf, the first candidate is token 0."""
        return self.tokens.gather(1, self.last.minimum(_reach(self.running, self.total, fraction)))

    def _by_token(self, values: Tensor) -> Tensor:
        """[rows, V], with 0 for the tokens that are not kept."""
        return values.new_zeros(self.softmax.x.shape).scatter_(1, self.tokens, values * (self.places <= self.last))


def draw_by_index(weights: Tensor, fraction: Tensor) -> Tensor:
    """For weights of up to 1. A row of 0s gives no token of use."""
    running = _masses(weights).cumsum(1)
    return _reach(running, running[:, -1:], fraction)


def _candidates(x: Tensor, rows: Rows, unfiltered: Tensor) -> Tensor:
    """As few as the host can tell are enough."""
    args, count = rows.args, x.shape[1]
    if not isinstance(args.temperature, Tensor) and args.temperature == 0:
        count = 1
    elif not isinstance(args.top_k, Tensor) and 0 < args.top_k < count:
        count = args.top_k
    indices, options = torch.arange(x.shape[1], device=x.device), (args.temperature, args.top_k, args.top_p, args.min_p)
    is_known = not any(isinstance(each, Tensor) for each in options) and args.temperature >= SMALLEST_NORMAL
    if is_known and (count, args.top_p, args.min_p) == (x.shape[1], 1, 0):
        return indices.expand_as(x)
    return torch.where(unfiltered, -indices, keys_of(x)).topk(count).indices


def _masses(weights: Tensor) -> Tensor:
    """The first is less one."""
    masses = (weights * BEST_MASS).long()
    masses[:, 0] -= 1
    return masses


def _reach(running: Tensor, mass: Tensor, fraction: Tensor) -> Tensor:
    """The place where the running mass passes `mass` * `fraction` / 2^62. The product is taken in halves."""
    (mass_high, mass_low), (high, low) = ((each >> 31, each & (2**31 - 1)) for each in (mass, fraction))
    return (running < mass_high * high + (mass_high * low >> 31) + (mass_low * high >> 31)).sum(1, keepdim=True)
