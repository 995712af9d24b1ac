"""The top-k of vLLM's sparse-attention indexer in decode. In prefill it calls an operator that `compat.vllm` has."""

from typing import Any

from torch import Tensor

import aiter_lite
from aiter_lite.integrations.engine.hooks import DeclinedError


def decode(
    self: Any,
    logits: Tensor,
    seq_lens: Tensor,
    next_n: int,
    topk_indices: Tensor,
    topk_tokens: int,
    max_seq_len: int = 0,
) -> None:
    """`max_seq_len` only helps vLLM to choose a kernel."""
    if self._backend != "auto":
        raise DeclinedError(f"sparse_indexer_topk_backend is {self._backend}")
    lengths = self._row_ends(seq_lens, next_n, len(logits))
    aiter_lite.ragged_topk(logits, topk_tokens, lengths, out=topk_indices[: len(logits), :topk_tokens])
