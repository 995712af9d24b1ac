"""SGLang's sampler with its penalties and logprobs, and its check of a block of drafts."""

import functools
from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import LogitBias, Penalties
from aiter_lite.integrations.engine import hooks, report, samplers
from aiter_lite.integrations.engine.hooks import DeclinedError, Function
from aiter_lite.ops.sampling.edits import MAX_BIASES

_IS_OURS = "_aiter_lite"
# With any other of a batch's facts, SGLang has a stage to run between the penalties and the draw. Seeded batches keep
# its penalties too: ours round otherwise, and a request must not notice whether a neighbour wants logprobs.
_KNOWN_FACTS = frozenset(
    [
        *("all_greedy", "any_greedy", "need_top_k", "need_top_p", "need_min_p", "npu_top_k_top_p_eligible"),
        *("max_top_k", "grammar", "penalties", "logit_bias"),
    ]
)


def register(forward: Function) -> None:
    """Under the names of SGLang's own backends, which its code needs for any call that ours leaves to it."""
    from sglang.srt.layers import sampler
    from sglang.srt.runtime_context import get_exec

    def create() -> Any:
        theirs, settings = sampler.Sampler(), get_exec()
        if settings.deterministic.enable_deterministic_inference or settings.features.enable_watermark:
            for step in ("sampler", "logprobs"):
                report.declined(step, "deterministic inference or a watermark needs SGLang's bits")
        else:
            theirs.forward = functools.partial(forward, sampler.Sampler.forward, theirs)
            setattr(theirs, _IS_OURS, True)
        return theirs

    for backend in ("flashinfer", "pytorch"):
        sampler.register_sampler_backend(backend, create)


def load(runner: Any) -> None:
    if hasattr(runner.sampler, _IS_OURS):
        samplers.load(torch.device(runner.device), [torch.float32])
    if runner.spec_algorithm.is_dflash() or runner.spec_algorithm.is_dfly():
        samplers.load_verify(torch.device(runner.device), [torch.float32])


def forward(
    self: Any,
    logits_output: Any,
    sampling_info: Any,
    return_logprob: bool,
    top_logprobs_nums: list[int],
    token_ids_logprobs: list[list[int] | None],
    positions: Tensor,
) -> Tensor:
    """The logits have been through SGLang's edits."""
    hooks.require_kernels(logits := logits_output.next_token_logits)
    tokens = _draw(logits, sampling_info, positions)
    if return_logprob:
        _write_logprobs(self, logits_output, sampling_info, tokens, top_logprobs_nums, token_ids_logprobs)
    self._sync_token_ids_across_tp(tokens, sampling_info)
    if sampling_info.sampling_mask_batch_indices is not None:
        logits_output.sampling_mask_output = _sampling_mask(self, logits, sampling_info, tokens)
    return tokens


def sample_with_penalties(
    self: Any,
    logits_output: Any,
    forward_batch: Any,
    observer: Any = None,
    graph_token_ids: Tensor | None = None,
    uncommitted_output_ids: Any = None,
) -> Any:
    """Saves SGLang's passes over the logits, if nothing else reads what they write. Otherwise `forward` comes later."""
    from sglang.srt.sampling import penalties, sampling_pipeline

    info, logits = forward_batch.sampling_info, logits_output.next_token_logits
    rows, bias = info.penalties, info.logit_bias
    if rows is None or not hasattr(self.sampler, _IS_OURS):
        return NotImplemented
    hooks.require_kernels(logits)
    hooks.require_defaults(info.facts, _KNOWN_FACTS)
    is_read = forward_batch.return_logprob or observer is not None or info.sampling_mask_batch_indices is not None
    ours = penalties._FREQUENCY | penalties._PRESENCE | penalties._REPETITION  # but not min_new_tokens
    # Only the GPU knows how many biases each request has, so the whole batch must keep to one's limit.
    is_lacking = rows.kinds & ~ours or (bias is not None and len(bias.values) > MAX_BIASES)
    if is_read or is_lacking or graph_token_ids is not None or (tables := rows.pool.live_tables()) is None:
        return NotImplemented

    indices = rows.penalty_indices
    if len(indices) < len(logits):
        indices = indices.new_full((len(logits),), -1).index_copy_(0, rows.rows.long(), indices)
    strengths = tables.repetition, tables.frequency, tables.presence
    edits: dict[str, Any] = {"penalties": Penalties(tables.counts, None, *strengths, indices)}
    if bias is not None and len(bias.values):
        starts = torch.searchsorted(bias.rows, torch.arange(len(logits), device=logits.device))
        edits["logit_bias"] = LogitBias(bias.token_ids, bias.values, starts=starts)
    sampling_pipeline.maybe_detect_nan(logits, "sampler: model logits")
    sampling_pipeline.apply_grammar_mask(logits, info)  # doing it again would change nothing
    tokens = samplers.draw(logits, **_filters(info), **edits)
    self.sampler._sync_token_ids_across_tp(tokens, info)
    rows.commit(tokens)
    return tokens


def verify(
    candidates: Tensor,
    next_token_logits: Tensor,
    sampling_info: Any,
    max_top_k: int | None = None,
    uniform_top_k_value: int | None = None,
) -> Any:
    """Returns how many of each request's drafts are accepted, and the token after them. The two k are only hints."""
    from sglang.srt.runtime_context import get_spec

    if max_top_k is None:  # a rehearsal, which reserves the memory for whatever SGLang may still check itself
        return NotImplemented
    spec = get_spec()
    is_exact = spec.speculative_accept_threshold_single == spec.speculative_accept_threshold_acc == 1
    if not is_exact or sampling_info.sampling_seeds is not None:
        raise DeclinedError("drafts are accepted by a threshold, or inference is deterministic")
    logits = next_token_logits.unflatten(0, candidates.shape)
    tokens, counts = samplers.verify(logits, candidates[:, 1:], **_filters(sampling_info))
    accepted = counts - 1
    return accepted, tokens.gather(1, accepted.long()[:, None]).squeeze(1)


def _filters(info: Any) -> dict[str, Any]:
    """SGLang gives a greedy request temperature 1 and a k of 1."""
    if info.facts.all_greedy:
        return {"temperature": 0.0, "order": "sglang"}
    filters = {"temperature": info.temperatures, "top_k": info.top_ks, "top_p": info.top_ps, "min_p": info.min_ps}
    return filters | {"order": "sglang"}


def _draw(logits: Tensor, info: Any, positions: Tensor) -> Tensor:
    if (seeds := info.sampling_seeds) is None:
        return samplers.draw(logits, **_filters(info))
    return samplers.draw(logits, **_filters(info), seed=seeds.view(torch.uint64), offset=positions[: len(logits)])


def _write_logprobs(
    sampler: Any, output: Any, info: Any, tokens: Tensor, counts: list[int], named: list[list[int] | None]
) -> None:
    """They are under the temperature, and before the filters."""
    from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB

    logits, temperature = output.next_token_logits, 1.0 if SGLANG_RETURN_ORIGINAL_LOGPROB else info.temperatures
    if any(each is not None for each in named):
        logprobs = (logits / temperature).log_softmax(-1)
        sampler.output_logprob_processor.compute_logprobs(logprobs, counts, named, tokens).write_output_to(output)
        return
    ids, logprobs, _ = aiter_lite.token_logprobs(logits, tokens, max(counts, default=0), temperature=temperature)
    logprobs.clamp_(min=torch.finfo(logprobs.dtype).min)  # as JSON has no infinity
    output.next_token_logprobs = logprobs[:, 0].contiguous()
    if any(counts):
        output.next_token_top_logprobs_val = [row[1 : 1 + n] for row, n in zip(logprobs, counts, strict=True)]
        output.next_token_top_logprobs_idx = [row[1 : 1 + n] for row, n in zip(ids, counts, strict=True)]


def _sampling_mask(sampler: Any, logits: Tensor, info: Any, tokens: Tensor) -> Any:
    """For the requests that want the tokens that they could have got."""
    from sglang.srt.layers.sampler import _SamplingMaskCapture

    rows = info.sampling_mask_batch_indices
    temperature, filters = info.temperatures[rows], {"top_k": info.top_ks, "top_p": info.top_ps, "min_p": info.min_ps}
    options = {name: each[rows] for name, each in filters.items()}
    kept = aiter_lite.mask_logits(logits[rows], **options, temperature=temperature, order="sglang")
    capture = _SamplingMaskCapture((kept / temperature).softmax(-1), None, None, rows)
    return sampler._build_sampling_mask_output(tokens, capture, info.sampling_support_logprobs_capture_indices)
