"""The arguments of the vocabulary's native calls. `check` mirrors kernels/sampling/call.h and call_options.h."""

from torch import Tensor

from aiter_lite.core.args import Args, Out


class TopkArgs(Args):
    logits: Tensor
    values: Out
    ids: Out
    top_k: int
    negate: bool  # rank the smallest first


class LogprobArgs(Args):
    logits: Tensor
    values: Out
    ids: Out
    ranks: Out
    tokens: Tensor
    top_k: int
    temperature: float | Tensor


class SampleArgs(Args):
    """The outputs, Options and Edits. `values` holds the logprobs, the masked logits or the probabilities."""

    logits: Tensor
    values: Out | None
    ids: Out | None
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor
    order: int
    slots: Tensor | None
    seed: int | Tensor
    offset: int | Tensor
    entropy: Tensor | None
    report: int
    bitmask: Tensor | None
    bitmask_rows: Tensor | None
    bias_ids: Tensor | None
    bias_values: Tensor | None
    bias_lengths: Tensor | None
    bias_starts: Tensor | None
    counts: Tensor | None
    prompt_mask: Tensor | None
    repetition: float | Tensor
    frequency: float | Tensor
    presence: float | Tensor
    penalty_rows: Tensor | None


class VerifyArgs(SampleArgs):
    """`values` holds the counts."""

    draft_tokens: Tensor
    draft_probs: Tensor | None
    row_starts: Tensor | None
    max_drafts: int
