"""Top-k and sampling by a sort, in plain torch and float64, sharing nothing with the kernels, and checks against it."""

import torch
from torch import Tensor

from aiter_lite.harness.compare import require

INF = float("inf")
MASS_TOLERANCE = 1e-5  # how far float32 may move a running probability, or a token's ratio to the best
LOGPROB_TOLERANCE = 2e-6  # relative, and absolute


def ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in descending order with NaN as -inf, [rows, V], and the tokens in that order."""
    x = logits.detach().reshape(-1, logits.shape[-1]).double().nan_to_num(-INF, INF, -INF) + 0.0
    values, tokens = x.sort(descending=True, stable=True)
    return values, tokens


def check_topk(x: Tensor, values: Tensor, indices: Tensor, *, largest: bool = True) -> None:
    """Raises AssertionError unless the indices match exactly and the values have x's own bits."""
    expected = ranked(x if largest else -x)[1][:, : indices.shape[-1]].reshape(indices.shape)
    require(indices == expected, "indices differ", indices, expected)
    expected_values = _bits(x).gather(-1, expected)
    require(_bits(values) == expected_values, "values differ", _bits(values), expected_values)


class Distribution:
    """What `sample` draws from. Options are numbers or [rows] tensors, within their ranges.

    Where a token lies within rounding of top-p's or min-p's limit, either side is right: a row may keep from
    `fewest` to `most` of its best tokens.
    """

    def __init__(
        self,
        logits: Tensor,
        *,
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor = 0,
        top_p: float | Tensor = 1.0,
        min_p: float | Tensor = 0.0,
    ) -> None:
        self.logits = logits.detach().reshape(-1, logits.shape[-1])
        x, self.tokens = ranked(logits)
        temperatures, k, p, least = (
            torch.as_tensor(option, dtype=torch.float64, device=x.device).reshape(-1, 1)
            for option in (temperature, top_k, top_p, min_p)
        )
        k = k.where(k > 0, INF).where(temperatures > 0, 1)
        allowed = (torch.arange(x.shape[1], device=x.device) < k) & (x > -INF)
        x = x.clamp(max=torch.finfo(torch.float32).max)
        self.raw_exponents = (x - x[:, :1]).nan_to_num(-INF, INF, -INF)
        self.exponents = (self.raw_exponents / temperatures.where(temperatures > 0, 1)).where(allowed, -INF)
        self.running = self.exponents.exp().cumsum(1)
        before = (self.running - self.exponents.exp()) / self.running[:, -1:]

        def count(margin: float) -> Tensor:
            in_nucleus = (before < p + margin) | (p == 1)
            likely = (self.exponents >= least.log() * (1 + margin) - margin) | (self.exponents == 0)
            return torch.maximum((allowed & in_nucleus & likely).sum(1, keepdim=True), allowed[:, :1])

        self.fewest, self.most = count(-MASS_TOLERANCE), count(MASS_TOLERANCE)

    def check_mask(self, masked: Tensor) -> None:
        """Raises AssertionError unless `masked` keeps the right logits, bit for bit."""
        masked = masked.reshape(self.logits.shape)
        kept = (masked != -INF).sum(1, keepdim=True)
        require((self.fewest <= kept) & (kept <= self.most), "the number kept differs", kept, self.fewest)
        stays = self.tokens.argsort(1) < kept
        expected = _bits(self.logits).where(stays, _bits(torch.full_like(masked, -INF)))
        require(_bits(masked) == expected, "logits differ", masked, self.logits.where(stays, -INF))

    def check_sample(
        self, tokens: Tensor, logprobs: Tensor, *, uniforms: Tensor | None = None, raw_logprobs: bool = False
    ) -> None:
        """Raises AssertionError unless each token could be drawn, and has its logprob.

        Given each row's random number in [0, 1), it must be the token at that share of the running probability.
        """
        tokens, logprobs, failed = tokens.reshape(-1, 1), logprobs.reshape(-1, 1), self.most == 0
        rank = (self.tokens == tokens).int().argmax(1, keepdim=True)
        possible = torch.where(failed, tokens == 0, (self.tokens.gather(1, rank) == tokens) & (rank < self.most))
        require(possible, "tokens are outside the filters", tokens, self.tokens)

        lightest, heaviest = (self.running.gather(1, (count - 1).clamp(min=0)) for count in (self.fewest, self.most))
        exponent = self.exponents.gather(1, rank)
        if uniforms is not None:
            share, through = uniforms.reshape(-1, 1), self.running.gather(1, rank)
            reached = through >= (share - MASS_TOLERANCE) * lightest
            first = through - exponent.exp() <= (share + MASS_TOLERANCE) * heaviest
            expected = self.tokens.gather(1, torch.searchsorted(self.running, share * lightest))
            require(reached & first | failed, "tokens differ", tokens, expected)

        if raw_logprobs:
            exponent = self.raw_exponents.gather(1, rank)
            lightest = heaviest = self.raw_exponents.exp().sum(1, keepdim=True)
        low, high = exponent - heaviest.log(), exponent - lightest.log()
        allowed = LOGPROB_TOLERANCE * (1 + low.abs())
        close = (low - allowed <= logprobs) & (logprobs <= high + allowed)
        require(torch.where(failed, logprobs == -INF, close), "logprobs differ", logprobs, high)


def uniforms(seed: int | Tensor, offset: int | Tensor, rows: int) -> Tensor:
    """Each row's number in [0, 1), in float64 on the CPU. Rows that share a seed differ by their place."""
    seeds, offsets = (torch.as_tensor(option).flatten().expand(rows).tolist() for option in (seed, offset))
    streams = [0] * rows if isinstance(seed, Tensor) else range(rows)
    shares = [philox(*numbers) % 2**64 / 2**64 for numbers in zip(seeds, offsets, streams, strict=True)]
    return torch.tensor(shares, dtype=torch.float64)


def philox(key: int, counter_low: int, counter_high: int) -> int:
    """Philox4x32-10 in Python's integers. The first word of each is the lowest."""
    word = 2**32
    (b, a), (d, c) = divmod(counter_low, word), divmod(counter_high, word)
    for step in range(10):
        first, second = divmod(a * 0xD2511F53, word), divmod(c * 0xCD9E8D57, word)
        keys = (key + step * 0x9E3779B9) % word, (key // word + step * 0xBB67AE85) % word
        a, b, c, d = second[0] ^ b ^ keys[0], second[1], first[0] ^ d ^ keys[1], first[1]
    return a + b * word + c * word**2 + d * word**3


def _bits(values: Tensor) -> Tensor:
    return values.detach().view(torch.int32 if values.dtype == torch.float32 else torch.int16)
