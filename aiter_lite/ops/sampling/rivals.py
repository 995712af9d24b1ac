"""What engines do without a fused sampler, in plain torch. Nothing here waits for the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from aiter_lite.harness.case import Tensors


class Request(NamedTuple):
    """A timed case. Where its inputs hold an option, each row has the value that is given here."""

    inputs: Tensors
    topk: int = 0
    top_p: float = 1.0
    temperature: float = 1.0
    logprobs: int = 0


def race(probs: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A draw from each row, [..., 1], since `multinomial` may wait for the GPU."""
    return (probs / torch.empty_like(probs).exponential_(generator=generator)).argmax(-1, keepdim=True)


class PlainTorch:
    """A method for each operator. It is told the largest per-row k, which spares it a full sort."""

    def __init__(self, request: Request) -> None:
        self.request, self.inputs, logits = request, request.inputs, request.inputs["logits"]
        shape = (-1, *[1] * (logits.dim() - 1))
        self.per_row = {name: tensor.view(shape) for name, tensor in self.inputs.items() if tensor.dim() == 1}
        self.ranks, self.bits = (torch.arange(n, dtype=torch.int32, device=logits.device) for n in (request.topk, 32))
        self.steps = torch.arange(logits.shape[1] if logits.dim() > 2 else 0, device=logits.device)

    def topk(self, logits: Tensor) -> object:
        return logits.topk(self.request.topk)

    def token_logprobs(self, logits: Tensor, tokens: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.per_row["tokens"] if tokens is None else tokens
        ids = torch.cat([tokens, logits.topk(self.request.logprobs).indices], -1)
        ranks = (logits >= logits.gather(-1, tokens)).sum(-1)
        return ids, logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids), ranks

    def mask_logits(self, logits: Tensor) -> Tensor:
        values, tokens = self._filtered(logits)
        return values.clone() if tokens is None else torch.full_like(logits, -torch.inf).scatter_(-1, tokens, values)

    def sampling_probs(self, logits: Tensor) -> Tensor:
        probs, tokens = self._candidates(logits)
        return probs if tokens is None else probs.new_zeros(logits.shape).scatter_(-1, tokens, probs)

    def sample(self, logits: Tensor) -> tuple[Tensor | None, ...]:
        tokens, logprobs = self._drawn(logits)
        return tokens, logprobs, *(self.token_logprobs(logits, tokens) if self.request.logprobs else ())

    top_k_sampling = sample

    def verify(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        drafts, q = self.inputs["draft_tokens"][..., None], self.inputs.get("draft_probs")
        if q is None:
            tokens = self._drawn(logits)[0][..., 0]
            accepted = (tokens[:, :-1] == drafts[..., 0]).cumprod(1).sum(1, keepdim=True)
        else:
            p = self.sampling_probs(logits)
            proposed = q.gather(-1, drafts)
            accepted = (torch.rand_like(proposed) * proposed < p.gather(-1, drafts)).cumprod(1).sum(1)
            last = accepted[..., None].expand(-1, -1, q.shape[-1])
            rejected = q.gather(1, last.clamp(max=q.shape[1] - 1)) * (accepted[..., None] < q.shape[1])
            recovered = race((p.gather(1, last) - rejected).clamp_(min=0))[:, 0]
            tokens = torch.constant_pad_nd(drafts[..., 0], (0, 1)).scatter_(1, accepted, recovered)
        return tokens.masked_fill(self.steps > accepted, -1), accepted[:, 0] + 1

    def _edited(self, logits: Tensor) -> Tensor:
        if "bitmask" not in self.inputs:
            return logits
        x, counts, prompt = logits.float(), self.inputs["penalties.counts"], self.inputs["penalties.prompt_mask"]
        if (drafts := self.inputs.get("draft_tokens")) is not None:
            drafted = torch.zeros_like(x, dtype=torch.int32)
            drafted[:, 1:].scatter_(-1, drafts[..., None], 1)
            counts, prompt = counts[:, None] + drafted.cumsum(1, dtype=torch.int32), prompt[:, None]
        allowed, prompted = (
            (words[..., None] >> self.bits & 1).bool().flatten(-2)[..., : x.shape[-1]]
            for words in (self.inputs["bitmask"], prompt)
        )
        repetition, frequency, presence = (
            self.per_row[f"penalties.{name}"] for name in ("repetition", "frequency", "presence")
        )
        generated = counts > 0
        x = torch.where(x > 0, x / repetition, x * repetition).where(generated | prompted, x)
        return (x - (frequency * counts + presence * generated)).where(allowed, -torch.inf)

    def _filtered(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The candidates' logits, with -inf for those dropped, and their tokens if they were reordered."""
        top_k, top_p = self.request.topk, self.request.top_p
        if not top_k and top_p == 1:
            return logits, None
        values, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
        if top_k and "top_k" in self.per_row:
            values = values.masked_fill(self.ranks >= self.per_row["top_k"], -torch.inf)
        if top_p < 1:
            reached = values.softmax(-1, dtype=torch.float32).cumsum(-1) >= self.per_row.get("top_p", top_p)
            values[..., 1:].masked_fill_(reached[..., :-1], -torch.inf)
        return values, tokens

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Likewise, their probabilities."""
        x, temperature = self._edited(logits), self.request.temperature
        if temperature == 0:
            best = x.argmax(-1, keepdim=True)
            return torch.ones_like(best, dtype=torch.float32), best
        if "temperature" in self.per_row or temperature != 1:
            x = x / self.per_row.get("temperature", temperature)
        values, tokens = self._filtered(x)
        return values.softmax(-1, dtype=torch.float32), tokens

    def _drawn(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.request.temperature == 0:
            return self._edited(logits).argmax(-1, keepdim=True), None
        probs, tokens = self._candidates(logits)
        winner = race(probs)
        return winner if tokens is None else tokens.gather(-1, winner), probs.gather(-1, winner).log()
