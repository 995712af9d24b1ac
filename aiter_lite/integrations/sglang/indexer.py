"""The top-k of SGLang's sparse-attention indexer in decode. Its prefill forms are those of `compat.sglang`."""

from torch import Tensor

import aiter_lite
from aiter_lite.integrations.engine.hooks import DeclinedError


def paged(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
    metadata: Tensor | None = None,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Ours needs no plan, and is always deterministic. SGLang still makes its plan, for the calls that it keeps."""
    if out_raw_indices is not None or trigger_at_entry:
        raise DeclinedError("it also wants the raw positions, or runs beside the next kernel")  # which is quicker there
    pages = {} if page_tables is None else {"page_table": page_tables, "page_size": page_size}
    aiter_lite.ragged_topk(scores, out_page_indices.shape[-1], seq_lens, **pages, out=out_page_indices)  # type: ignore[arg-type]
