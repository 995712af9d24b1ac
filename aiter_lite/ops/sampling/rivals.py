"""What the vocabulary's operators are timed beside: plain torch, and FlashInfer if it is installed."""

from typing import Any

import torch
from torch import Tensor

from aiter_lite.harness.case import Tensors
from aiter_lite.harness.timing import Call


def plain_torch(op: str, top_k: int, top_p: float, inputs: Tensors) -> Call:
    """What engines do without a fused sampler. It is told the largest per-row k, which spares it a full sort."""
    per_row = {name: tensor[:, None] for name, tensor in inputs.items()}
    temperature, k, p = per_row.get("temperature"), per_row.get("top_k"), per_row.get("top_p", top_p)
    ranks = torch.arange(top_k, device=inputs["logits"].device)

    def filtered(logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The candidates' logits, with -inf for those dropped, and their tokens if they were reordered."""
        if not top_k and top_p == 1:
            return logits, None
        values, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
        if top_k and k is not None:
            values = values.masked_fill(ranks >= k, -torch.inf)
        if top_p < 1:
            reached = values.softmax(-1, dtype=torch.float32).cumsum(-1) >= p
            values[:, 1:].masked_fill_(reached[:, :-1], -torch.inf)
        return values, tokens

    def sample(logits: Tensor) -> tuple[Tensor, Tensor]:
        values, tokens = filtered(logits if temperature is None else logits / temperature)
        probabilities = values.softmax(-1, dtype=torch.float32)
        # An exponential race, since multinomial may wait for the GPU.
        winner = (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, keepdim=True)
        return winner if tokens is None else tokens.gather(-1, winner), probabilities.gather(-1, winner).log()

    def mask_logits(logits: Tensor) -> Tensor:
        values, tokens = filtered(logits)
        return values.clone() if tokens is None else torch.full_like(logits, -torch.inf).scatter_(-1, tokens, values)

    return {"topk": lambda logits: logits.topk(top_k), "mask_logits": mask_logits}.get(op, sample)


def flashinfer(op: str, top_k: int, top_p: float, inputs: Tensors) -> Call:
    """As of its version 0.7.8. Its samplers give no logprob."""
    import flashinfer

    options: dict[str, Any] = {"temperature": 1.0, "top_k": top_k, "top_p": top_p, "seed": 1, "offset": 0} | inputs
    temperature, k, p, seed, offset, *_ = options.values()
    if op == "topk":
        return lambda logits: flashinfer.top_k(logits, k, sorted=True, deterministic=True)
    if op == "mask_logits":
        if top_p < 1 or not top_k:
            raise NotImplementedError("it masks logits by top-k alone")
        return lambda logits: flashinfer.top_k_mask_logits(logits, k)
    if not top_k:
        return lambda logits: flashinfer.top_p_sampling_from_probs(
            flashinfer.softmax(logits, temperature), p, seed=seed, offset=offset
        )
    if "temperature" not in inputs:
        return lambda logits: flashinfer.top_k_top_p_sampling_from_logits(logits, k, p, seed=seed, offset=offset)
    divisor = temperature[:, None]
    return lambda logits: flashinfer.top_k_top_p_sampling_from_logits(
        logits / divisor, k, p, seed=seed, offset=offset, top_k_max=top_k
    )
