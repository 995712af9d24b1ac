"""For the reference: the filters and the draw, by a sort and in float64."""

import torch
from torch import Tensor

from aiter_lite.harness.compare import require
from aiter_lite.ops.sampling.reference_rows import INF, LARGEST, as_rows, clamped

MASS_TOLERANCE = 1e-5  # how far float32 may move a running probability, or a token's ratio to the best
LOGPROB_TOLERANCE = 2e-6  # relative, and absolute
LEAST_TEMPERATURE = 2 / (1.375 * 2.0**127)  # that a positive one acts as
LEAST_DRAWN = -28  # the exponent below which a token is never drawn
UNDERFLOW = 2.0**-120  # a smaller probability may be given as 0


def ranked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in descending order with NaN as -inf, [rows, V], and the tokens in that order."""
    values, tokens = (as_rows(logits).float().nan_to_num(-INF, INF, -INF) + 0.0).sort(descending=True, stable=True)
    return values.double(), tokens


def exponents_of(logits: Tensor, temperature: Tensor | None = None) -> Tensor:
    """(x - max) / temperature in float64, with NaN as -inf and +inf as the largest float32. 0 counts as 1."""
    x = logits.double().nan_to_num(-INF, LARGEST, -INF)
    x = (x - x.amax(1, keepdim=True)).nan_to_num(-INF, INF, -INF)
    if temperature is None:
        return x
    return x / temperature.double().clamp(min=LEAST_TEMPERATURE).where(temperature > 0, 1)


def is_logprob(logprobs: Tensor, exponents: Tensor, lightest: Tensor, heaviest: Tensor) -> Tensor:
    """Whether they are right, for some total from `lightest` to `heaviest`. Only an exponent of -inf gives -inf."""
    low, high = (exponents.clamp(min=-LARGEST) - total.log() for total in (heaviest, lightest))
    allowed = LOGPROB_TOLERANCE * (1 + low.abs())
    return torch.where(exponents == -INF, logprobs == -INF, (low - allowed <= logprobs) & (logprobs <= high + allowed))


def bits_of(values: Tensor) -> Tensor:
    return values.detach().view(torch.int32 if values.dtype == torch.float32 else torch.int16)


class Distribution:
    """What `sample` draws from, given the edited logits. Options are numbers or [rows] tensors.

    Where a token lies within rounding of top-p's or min-p's limit, either side is right: a row may keep from
    `fewest` to `most` of its best tokens, whose weights add up to between `lightest` and `heaviest`.
    """

    def __init__(
        self,
        logits: Tensor,
        *,
        temperature: float | Tensor = 1.0,
        top_k: int | Tensor = 0,
        top_p: float | Tensor = 1.0,
        min_p: float | Tensor = 0.0,
        order: str = "transformers",
    ) -> None:
        self.logits = as_rows(logits)
        x, self.tokens = ranked(logits)
        device, columns = x.device, x.shape[1]
        self.places = torch.arange(columns, device=device)
        self.ranks = torch.empty_like(self.tokens).scatter_(1, self.tokens, self.places.expand_as(x))
        temperatures = clamped(temperature, 1, 0, LARGEST, device)
        p, least = clamped(top_p, 1, 0, 1, device).double(), clamped(min_p, 0, 0, 1, device).double()
        k = torch.as_tensor(top_k, device=device).reshape(-1, 1).long()
        k = k.where(k > 0, columns).where(temperatures > 0, 1)
        self.is_unfiltered = ((k >= columns) & (p == 1) & (least == 0)).expand(len(x), 1)

        self.exponents = exponents_of(x, temperatures)
        self.weights = self.exponents.exp()
        self.running = self.weights.cumsum(1)
        before, finite = self.running - self.weights, (x > -INF).sum(1, keepdim=True)
        after_top_k = torch.minimum(finite, k)

        def count(margin: float) -> Tensor:
            likely = (self.exponents >= least.log() * (1 + margin) - margin) | (self.exponents == 0)
            after_min_p = torch.minimum(likely.sum(1, keepdim=True), after_top_k)
            whole = self._total({"transformers": after_top_k, "vllm": after_min_p, "sglang": finite}[order])
            nucleus = (before < (p + margin) * whole).sum(1, keepdim=True).clamp(min=1).where(p < 1, columns)
            return torch.minimum(nucleus, after_min_p)

        self.fewest, self.most = count(-MASS_TOLERANCE), count(MASS_TOLERANCE)
        self.lightest, self.heaviest = self._total(self.fewest), self._total(self.most)

    def _total(self, count: Tensor) -> Tensor:
        """The weight of the best tokens, or 1 for none."""
        return self.running.gather(1, (count - 1).clamp(min=0)).where(count > 0, 1)

    def prob_bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each token's probability may be, [rows, V]."""
        weights = self.weights.gather(1, self.ranks)
        low, high = weights * (self.ranks < self.fewest), weights * (self.ranks < self.most)
        return low * ((1 - MASS_TOLERANCE) / self.heaviest), high * ((1 + MASS_TOLERANCE) / self.lightest)

    def draws(self, tokens: Tensor, uniforms: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Whether each token could be drawn, and one that could, both [rows, 1].

        Given a row's random number in [0, 1), and not NaN, it must be the token at that share of the running
        probability. That runs from the best token on, or by index if the row has no filter.
        """
        tokens = tokens.reshape(-1, 1).long()
        token = tokens.clamp(0, len(self.places) - 1)
        rank, expected = self.ranks.gather(1, token), self.tokens[:, :1]
        possible = (token == tokens) & (rank < self.most) & (self.exponents.gather(1, rank) >= LEAST_DRAWN)
        if uniforms is not None:
            share, running = uniforms.reshape(-1, 1).to(token.device), self.running
            if self.is_unfiltered.any():
                running = self.weights.gather(1, self.ranks).cumsum(1).where(self.is_unfiltered, running)
            through = running.gather(1, token.where(self.is_unfiltered, rank))
            reached = through >= (share - MASS_TOLERANCE) * self.lightest
            first = through - self.weights.gather(1, rank) <= (share + MASS_TOLERANCE) * self.heaviest
            possible &= reached & first | share.isnan()
            place = torch.searchsorted(running, share.nan_to_num(0) * self.lightest).clamp(max=len(self.places) - 1)
            expected = place.where(self.is_unfiltered, self.tokens.gather(1, place))
        return possible.where(self.most > 0, tokens == 0), expected.where(self.most > 0, 0)

    def check_sample(
        self,
        tokens: Tensor,
        logprobs: Tensor | None,
        *,
        uniforms: Tensor | None = None,
        raw_logprobs: bool = False,
        untouched: Tensor | None = None,
    ) -> None:
        """Raises AssertionError unless `draws` allows each token, and it has its logprob.

        Raw logprobs are those of `untouched`, the logits before their edits.
        """
        tokens = tokens.reshape(-1, 1).long()
        require(self.draws(tokens)[0], "tokens are outside the filters", tokens, self.tokens)
        if uniforms is not None:
            possible, expected = self.draws(tokens, uniforms)
            require(possible, "tokens differ", tokens, expected)
        if logprobs is None:
            return
        logprobs, lightest, heaviest = logprobs.reshape(-1, 1), self.lightest, self.heaviest
        exponent = self.exponents.gather(1, self.ranks.gather(1, tokens))
        if raw_logprobs:
            exponents = exponents_of(self.logits if untouched is None else as_rows(untouched))
            exponent = exponents.gather(1, tokens).where(self.most > 0, -INF)
            lightest = heaviest = exponents.exp().sum(1, keepdim=True)
        close = is_logprob(logprobs, exponent, lightest, heaviest)
        require(close, "logprobs differ", logprobs, exponent - lightest.log())

    def check_mask(self, masked: Tensor) -> None:
        """Raises AssertionError unless `masked` keeps the right logits, bit for bit."""
        masked = masked.reshape(self.logits.shape)
        kept = (masked != -INF).sum(1, keepdim=True)
        require((self.fewest <= kept) & (kept <= self.most), "the number kept differs", kept, self.fewest)
        stays = self.ranks < kept
        expected = bits_of(self.logits).where(stays, bits_of(torch.full_like(masked, -INF)))
        require(bits_of(masked) == expected, "logits differ", masked, self.logits.where(stays, -INF))

    def check_probs(self, probs: Tensor) -> None:
        """Raises AssertionError unless the kept tokens have their probabilities, and all others exactly 0."""
        probs = probs.reshape(self.logits.shape).gather(1, self.tokens)
        kept = torch.maximum(((probs != 0) * (self.places + 1)).amax(1, keepdim=True), self.fewest)
        require(kept <= self.most, "the number kept differs", kept, self.most)
        total = self._total(kept)
        expected = (self.weights / total).where(self.places < kept, 0)
        allowed = expected * LOGPROB_TOLERANCE * (1 + total.log() - self.exponents.clamp(min=-200)) + UNDERFLOW
        close = ((probs - expected).abs() <= allowed) & (probs >= 0)
        require(close, "probabilities, best first, differ", probs, expected)
