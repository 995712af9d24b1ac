"""The vocabulary operators that are timed: ours, plain torch, and the peers that are installed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.bench.timing import Call

SEED = 1


class Request(NamedTuple):
    op: str
    dtype: torch.dtype
    batch: int
    vocab: int
    k: int  # 0 for no top-k
    top_p: float = 1.0
    per_row: bool = False

    def options(self, device: torch.device) -> tuple[Any, ...]:
        """temperature, top_k, top_p, seed and offset. As tensors they hold the same filters, so that times compare."""
        if not self.per_row:
            return 1.0, self.k, self.top_p, SEED, 0
        ones, rows = torch.ones(self.batch, device=device), torch.arange(self.batch, device=device)
        return ones, torch.full_like(rows, self.k, dtype=torch.int32), ones * self.top_p, SEED + rows, rows


def ours(request: Request, device: torch.device) -> Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]:
    """The outputs start poisoned, except those of `topk`, which makes its own."""
    temperature, k, p, seed, offset = request.options(device)
    if request.op == "topk":
        return lambda logits: aiter_lite.topk(logits, k)
    if request.op == "mask_logits":
        masked = torch.full((request.batch, request.vocab), torch.nan, dtype=request.dtype, device=device)
        return lambda logits: aiter_lite.mask_logits(logits, top_k=k, top_p=p, out=masked)
    out = torch.full((request.batch,), -7, device=device), torch.full((request.batch,), torch.nan, device=device)
    return lambda logits: aiter_lite.sample(
        logits, temperature=temperature, top_k=k, top_p=p, seed=seed, offset=offset, out=out
    )


def plain_torch(request: Request, device: torch.device) -> Call:
    """What engines do without a fused sampler. It is told the largest per-row k, which spares it a full sort."""
    temperature, k, p, *_ = (option[:, None] if request.per_row else option for option in request.options(device))
    ranks = torch.arange(request.k, device=device)

    def filtered(logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The candidates' logits, with -inf for those dropped, and their tokens if they were reordered."""
        if not request.k and request.top_p == 1:
            return logits, None
        values, tokens = logits.topk(request.k) if request.k else logits.sort(descending=True)
        if request.k and request.per_row:
            values = values.masked_fill(ranks >= k, -torch.inf)
        if request.top_p < 1:
            reached = values.softmax(-1, dtype=torch.float32).cumsum(-1) >= p
            values[:, 1:].masked_fill_(reached[:, :-1], -torch.inf)
        return values, tokens

    def sample(logits: Tensor) -> tuple[Tensor, Tensor]:
        values, tokens = filtered(logits / temperature if request.per_row else logits)
        probabilities = values.softmax(-1, dtype=torch.float32)
        # An exponential race, since multinomial may wait for the GPU.
        winner = (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)
        return winner if tokens is None else tokens.gather(-1, winner), probabilities.gather(-1, winner).log()

    def mask_logits(logits: Tensor) -> Tensor:
        values, tokens = filtered(logits)
        return values.clone() if tokens is None else torch.full_like(logits, -torch.inf).scatter_(-1, tokens, values)

    if request.op == "topk":
        return lambda logits: logits.topk(k)
    return sample if request.op == "sample" else mask_logits


def _flashinfer(request: Request, device: torch.device) -> Call:
    """As of its version 0.7.8. Its samplers give no logprob."""
    import flashinfer

    temperature, k, p, seed, offset = request.options(device)
    if request.op == "topk":
        return lambda logits: flashinfer.top_k(logits, k, sorted=True, deterministic=True)
    if request.op == "mask_logits":
        if request.top_p < 1 or not request.k:
            raise NotImplementedError("it masks logits by top-k alone")
        return lambda logits: flashinfer.top_k_mask_logits(logits, k)
    if not request.k:
        return lambda logits: flashinfer.top_p_sampling_from_probs(
            flashinfer.softmax(logits, temperature), p, seed=seed, offset=offset
        )
    if not request.per_row:
        return lambda logits: flashinfer.top_k_top_p_sampling_from_logits(logits, k, p, seed=seed, offset=offset)
    divisor = temperature[:, None]
    return lambda logits: flashinfer.top_k_top_p_sampling_from_logits(
        logits / divisor, k, p, seed=seed, offset=offset, top_k_max=request.k
    )


PEERS: dict[str, Callable[[Request, torch.device], Call]] = {"flashinfer": _flashinfer}
