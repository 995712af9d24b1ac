"""The vocabulary's operators in plain torch, with the integer masses and the draw of kernels/sampling/rules.h."""

import math

import torch
from torch import Tensor

from aiter_lite.backends.portable import flat, keys_of, without_nan, write
from aiter_lite.core.arguments import LARGEST_FLOAT32
from aiter_lite.ops.sampling.declaration import VocabArgs, VocabKey
from aiter_lite.ops.sampling.options import Options, Report
from aiter_lite.ops.sampling.philox import philox

BEST_MASS = 2**39
MAXIMA = {"temperature": LARGEST_FLOAT32, "top_p": 1.0, "min_p": 1.0}  # of the options that are not integers


def topk(key: VocabKey, args: VocabArgs) -> None:
    if args.rows:
        logits = flat(args.logits, args.rows, -1)
        x = logits.float().contiguous()
        best = keys_of(-x if args.variant else x).topk(int(args.top_k)).indices
        bits = torch.int32 if logits.itemsize == 4 else torch.int16  # a gather of floats may change a NaN's
        write((args.values.view(bits), logits.view(bits).gather(1, best)), (args.ids, best))


def mask_logits(key: VocabKey, args: VocabArgs) -> None:
    if args.rows:
        write((args.values, flat(args.logits, args.rows, -1).masked_fill(~Filtered(args).kept(), -math.inf)))


def sample(key: VocabKey, args: VocabArgs) -> None:
    if args.rows:
        tokens, logprobs = Filtered(args).draw(raw=args.variant == Report.RAW_LOGPROB)
        write((args.values, logprobs.exp() if args.variant == Report.PROBABILITY else logprobs), (args.ids, tokens))


class Filtered:
    """Each row's candidates, best first, and the rank of the last that the filters keep.

    Sums of masses are held less one, since 2^24 equal tokens weigh 2^63.
    """

    def __init__(self, args: VocabArgs) -> None:
        x = without_nan(flat(args.logits, args.rows, -1).float().contiguous())
        self.x, self.args = x, args
        self.keys = keys_of(x)
        self.best_keys, self.tokens = self.keys.topk(self._max_kept())
        self.best = x.gather(1, self.tokens)

        temperature, top_k, top_p, min_p = map(self._option, Options._fields[:4])
        self.exponents = self._exponents(self.best, 1 / temperature.masked_fill(temperature == 0, 1.0))
        top_k = top_k.masked_fill(temperature == 0, 1)
        in_top_k = (self.best > -math.inf) & ((torch.arange(self.best.shape[1], device=x.device) < top_k) | (top_k < 1))
        self.running = _masses_less_one(self.exponents.where(in_top_k, -math.inf)).cumsum(1)

        fraction = (top_p * 2.0**62).long()
        # float32 may have rounded it up, and 0.3 should keep three of ten equals.
        nucleus = self._reach(self.running[:, -1:], fraction - (fraction >> 24))
        last = (_count(in_top_k & (self.exponents >= min_p.log())) - 1).clamp(min=0)
        self.last = torch.where(top_p < 1, last.minimum(nucleus), last)

    def kept(self) -> Tensor:
        return (self.keys >= self.best_keys.gather(1, self.last)) & (self.x > -math.inf)

    def draw(self, raw: bool) -> tuple[Tensor, Tensor]:
        """The tokens and their logprobs. With nothing above -inf, the best token is 0."""
        total = self.running.gather(1, self.last)
        rank = self.last
        if self.best.shape[1] > 1:
            rank = rank.minimum(self._reach(total, self._random_fraction()))
        exponent = self.exponents.gather(1, rank)
        if raw:
            one = self.x.new_ones(1)
            exponent = self._exponents(self.best.gather(1, rank), one)
            total = _masses_less_one(self._exponents(self.x, one)).sum(1, keepdim=True)
        logprobs = exponent.clamp(min=-LARGEST_FLOAT32) - ((total - (BEST_MASS - 1)).float() / BEST_MASS).log1p()
        return self.tokens.gather(1, rank), logprobs.where(self.best[:, :1] > -math.inf, -math.inf)

    def _max_kept(self) -> int:
        """As far as the host knows."""
        temperature, top_k, columns = self.args.temperature, self.args.top_k, self.x.shape[1]
        if not isinstance(temperature, Tensor) and temperature == 0:
            return 1
        return top_k if isinstance(top_k, int) and 0 < top_k < columns else columns

    def _option(self, name: str) -> Tensor:
        """[rows, 1] or [1, 1], in float32 and brought into range, or in int64."""
        value, dtype = getattr(self.args, name), torch.float32 if name in MAXIMA else torch.int64
        if not isinstance(value, Tensor):
            return self.x.new_full((1, 1), value, dtype=dtype)
        value = flat(value, -1, 1).to(dtype)
        return value.nan_to_num(Options._field_defaults[name]).clamp(0.0, MAXIMA[name]) if name in MAXIMA else value

    def _exponents(self, x: Tensor, inverse_temperature: Tensor) -> Tensor:
        """(x - max) / temperature. Halving first keeps the difference finite."""
        half_max = self.best[:, :1].clamp(-LARGEST_FLOAT32, LARGEST_FLOAT32) / 2
        return (x.clamp(max=LARGEST_FLOAT32) / 2 - half_max) * (2 * inverse_temperature).clamp(max=LARGEST_FLOAT32)

    def _reach(self, mass: Tensor, fraction: Tensor) -> Tensor:
        """The rank where the running mass passes `mass` * `fraction` / 2^62. The product is taken in halves."""
        (mass_high, mass_low), (high, low) = ((each >> 31, each & (2**31 - 1)) for each in (mass, fraction))
        return _count(self.running < mass_high * high + (mass_high * low >> 31) + (mass_low * high >> 31))

    def _random_fraction(self) -> Tensor:
        seed, offset, entropy = map(self._option, Options._fields[4:])
        stream = torch.arange(len(self.x), device=self.x.device)[:, None]  # rows that share one seed differ by it
        if isinstance(self.args.seed, Tensor):
            stream = stream.masked_fill(seed >= 0, 0)
        return philox(seed.where(seed >= 0, entropy), offset.clamp(min=0), stream)


def _masses_less_one(exponents: Tensor) -> Tensor:
    masses = (exponents.exp() * BEST_MASS).long()
    masses[:, 0] -= 1
    return masses


def _count(flags: Tensor) -> Tensor:
    return flags.sum(1, keepdim=True)
