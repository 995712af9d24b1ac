"""The cases of `verify`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

from aiter_lite.core.fields import Option
from aiter_lite.harness.case import Flags, Grid, Tensors
from aiter_lite.harness.inputs import CPU, INPUT_SETS, MAX_LOGITS, NAN, laid_out, normal, poisoned
from aiter_lite.ops.sampling import reference
from aiter_lite.ops.sampling.cases import SHORT_VOCAB
from aiter_lite.ops.sampling.cases_filters import FilterCase
from aiter_lite.ops.sampling.cases_inputs import cycle
from aiter_lite.ops.sampling.options import MAX_COLUMNS, MAX_DRAFTS
from aiter_lite.ops.sampling.rivals import race

LIKELY = 40.0  # a logit that wins in most hard rows


class VerifyCase(FilterCase):
    drafts: Annotated[int, Option("for each request of verify")] = 3
    draft_probs: Annotated[bool, Option("also give it their distribution")] = False

    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("verify", {"batch": [1], "topk": [20]})]

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        """Any seed gives the same, since the drafts must suit every input that is cycled through."""
        logits, n = self._logits(device), self.drafts
        picks, q = self._drafted(logits)
        given = self.seed_tensors(device, unsigned=True)
        if "flat" in self.forms:  # some requests have fewer rows, none or too many, and the last may pass the end
            starts = torch.arange(self.tokens + 1) * (n + 1) + cycle([0, 0, 1, 0, n + 1], self.tokens + 1)
            logits, picks = logits.flatten(0, 1), picks.flatten().roll(1).int()
            given |= {"draft_tokens": picks, "row_starts": starts, "offset": torch.arange(len(picks)) * 3}
        else:
            given["draft_tokens"] = picks[:, :n].contiguous()
        if self.draft_probs:
            given["draft_probs"] = q[:, :n].contiguous()
        return {"logits": laid_out(logits, self.layout)} | given | self.option_tensors(logits.shape[:-1], device)

    def _logits(self, device: torch.device) -> Tensor:
        rows = self.drafts + 1
        if not self.hard:
            return self.rows(self.tokens * rows, device, 0).view(self.tokens, rows, self.vocab)
        # A request has one kind of row. Its first few get a likely token, so that any of them may be its last.
        logits = self.rows(self.tokens, device, 0)[:, None].repeat(1, rows, 1)
        requests, steps = (torch.arange(rows) < torch.arange(self.tokens)[:, None] % rows).nonzero().unbind(1)
        logits[requests, steps, (requests * 101 + steps // 2) % self.vocab] = LIKELY
        return logits

    def _drafted(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the pick and the distribution of a drafter that sees it through some noise."""
        noise = normal(*logits.shape, device=logits.device, seed=INPUT_SETS)
        q = noise.mul_(0.5).add_(logits.nan_to_num(0).clamp_(-99, 99)).div_(max(self.temperature, 0.01)).softmax(-1)
        picks = race(q, torch.Generator(q.device).manual_seed(1))[..., 0] if self.draft_probs else q.argmax(-1)
        if self.hard:
            picks[4::7, 1:2], picks[6::11, :1], q[..., 1::97], q[..., 2::97] = -1, self.vocab, NAN, -1
        return picks, q

    def cycled(self, device: torch.device) -> list[Tensor]:
        return [self._logits(device) for _ in range(INPUT_SETS)]

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        return super().keywords(inputs) | ({"max_drafts": self.drafts} if "row_starts" in inputs else {})

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        dtype, gap = torch.int32 if self.layout == "strided" else torch.int64, 3 * (self.layout != "packed")
        tokens = poisoned(self.tokens, self.drafts + 1, dtype=dtype, gap=gap, device=device)
        return [tokens, poisoned(self.tokens, dtype=torch.int32, device=device)]

    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        given = self.keywords(inputs)
        reference.check_verify(inputs["logits"], given.pop("draft_tokens"), *outputs, **given)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        first, *others = (case.replace(drafts=2) for case in super().hard_cases(op, key))
        short = first.replace(vocab=SHORT_VOCAB, drafts=4)
        flat, with_probs = short.replace(forms=(*first.forms, "flat")), short.replace(draft_probs=True)
        return [first, with_probs, flat, first.replace(tokens=28, draft_probs=True), *others]

    def resized(self, tokens: int) -> list[Self]:
        """To so many rows of logits, which is what `most_rows` counts."""
        rows = next((rows for rows in range(2, MAX_DRAFTS + 2) if tokens % rows == 0), 1)
        return [self.replace(tokens=tokens // rows, drafts=rows - 1)]

    @classmethod
    def own_grid(cls, op: str) -> Grid:
        return super().own_grid(op) | {"draft_probs": [False], "drafts": [3]}

    @classmethod
    def implied(cls, flags: Flags) -> list[str]:
        return ["verify"]

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "drafts", MAX_DRAFTS
        yield "vocab", min(MAX_COLUMNS, 2 * MAX_LOGITS // (self.drafts + 1))
        yield "tokens", 2 * MAX_LOGITS // (self.drafts + 1) // self.vocab

    def usual_values(self) -> dict[str, object]:
        return super().usual_values() | {"drafts": self.drafts, "draft_probs": self.draft_probs}
