"""`sample` for logits that are sharded over the vocabulary.

A row's k best tokens are among the k best of each shard. Put side by side in the order of the ranks, those candidates
break ties as the whole row does. Masses are integers relative to the best token, and the random number does not
depend on the columns (see kernels/sampling/rules.h), so a draw from the candidates has the bits of a draw from the row.
That fails where edits change the ranks, or top-p is a share of the whole row. Then the ranks gather the logits.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aiter_lite.core import arguments, tracers, writes
from aiter_lite.core.arguments import LARGEST_FLOAT32, LARGEST_INT64
from aiter_lite.ops.sampling import functions as sampling
from aiter_lite.ops.sampling.args import SampleArgs
from aiter_lite.ops.sampling.call import SAMPLE_NAMES, by_row_number, sample_outputs
from aiter_lite.ops.sampling.declaration import SAMPLE
from aiter_lite.ops.sampling.edits import LogitBias, Penalties, checked_edits
from aiter_lite.ops.sampling.options import MAX_COLUMNS, ORDERS, Options, Report, filter_options, random_options
from aiter_lite.ops.sampling.ranking import topk

__all__ = ["sample"]

_OPTIONS = len(Options._fields)


def sample(
    logits: Tensor,
    *,
    shard_sizes: Sequence[int],
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
    max_top_k: int | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    generator: torch.Generator | None = None,
    raw_logprobs: bool = False,
    out: tuple[Tensor, Tensor | None] | None = None,
    order: str = "transformers",
    slots: Tensor | None = None,
    bitmask: Tensor | None = None,
    bitmask_rows: Tensor | None = None,
    logit_bias: LogitBias | None = None,
    penalties: Penalties | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives every rank the tokens and logprobs of `aiter_lite.sample` on the whole rows, with one all-gather.

    With top-k, or a temperature of 0, the ranks exchange only their best tokens. They gather the logits otherwise, and
    also for a `bitmask`, a `logit_bias`, `penalties`, or a `top_p` in SGLang's order.
    All must pass the same layout and options, and logits of one dtype and number of rows: that is not checked.

    Args:
        logits: this rank's shard, [..., columns]. Columns past its tokens are padding, and may hold anything.
        shard_sizes: how many tokens each rank of the group holds. The vocabulary runs through them in order.
        vocab_size: tokens from this one on are padding too. The default is the sum of `shard_sizes`.
        group: the default is torch's default group.
        max_top_k: the largest k, without which a `top_k` tensor gathers the logits. A row that asks for more
            tokens, or for all, gets this many.
        generator: every rank's advances, and that of the group's first rank decides.

    The other arguments are those of `aiter_lite.sample`. Edits cover the whole vocabulary, without its padding.
    """
    group = _own_group(group)
    sizes = _real_sizes(shard_sizes, vocab_size, group.size())
    shard = _without_padding(logits, sizes[group.rank()])
    raw = arguments.flag("raw_logprobs", raw_logprobs)
    tokens, logprobs = sample_outputs(shard, out)
    filters = filter_options(temperature, top_k, top_p, min_p, order, slots)
    edits = checked_edits(bitmask, bitmask_rows, logit_bias, penalties) or ()
    k = _max_kept(filters[0], filters[1], max_top_k)
    report = Report.RAW_LOGPROB.value if raw and logprobs is not None else Report.LOGPROB.value
    given: tuple[Any, ...] = (*filters, *random_options(seed, offset, generator, shard, filters[0]), report, *edits)
    given = by_row_number(given, logits)
    _check_tensors((logits, logprobs, tokens, *given), sum(sizes))
    if 0 in shard.shape[:-1]:
        return tokens, logprobs

    options, has_top_k = Options(*given[:_OPTIONS]), 0 < k < sum(sizes)
    if has_top_k and isinstance(options.top_k, Tensor):
        options = options._replace(top_k=torch.threshold(options.top_k, 0, k).clamp_(max=k))
    has_top_p = k != 1 and (isinstance(options.top_p, Tensor) or options.top_p < 1)
    results = tokens.view(shard.shape[:-1]), None if logprobs is None else logprobs.detach().view(shard.shape[:-1])
    if has_top_k and len(edits) == 0 and not (has_top_p and options.order == ORDERS["sglang"]):
        _draw_from_candidates(shard, sizes, group, options, k, *results)
    else:
        _draw_from_whole_rows(shard, sizes, group, options, given[_OPTIONS:], *results)
    if logprobs is not None:
        _replace_history(logprobs)
    return tokens, logprobs


def _draw_from_candidates(
    shard: Tensor,
    sizes: list[int],
    group: dist.ProcessGroup,
    options: Options,
    k: int,
    tokens: Tensor,
    logprobs: Tensor | None,
) -> None:
    # There must be more than k in all. Otherwise top-k would be no filter, and the draw would go by index.
    count = min(k if len(sizes) > 1 else k + 1, max(sizes))
    values, ids = _candidates(shard, count, start=sum(sizes[: group.rank()]))
    raw = options.report == Report.RAW_LOGPROB.value
    parts = [ids, _logprob_of_best(shard), values] if raw else [ids, values]
    gathered, options = _exchange(parts, options._replace(report=Report.LOGPROB.value), group)

    values = gathered[-1].flatten(-2)
    ids = gathered[0].to(tokens.dtype, memory_format=torch.contiguous_format).flatten(-2)
    places = tokens.new_empty(tokens.shape)
    drawn = tokens.new_empty(tokens.shape, dtype=torch.float32) if logprobs is None else logprobs
    SAMPLE.run(SAMPLE_NAMES, (values.dtype, False), values, drawn, places, *options)
    # A row with nothing above -inf gives place 0, which then holds token 0, or an empty shard's filler of 0.
    # One whose slot is out of range gives that place too, but with the first shard's best token in it.
    failed = None if options.slots is None else drawn.isneginf()
    places = places.long().unsqueeze(-1)
    tokens.copy_(ids.gather(-1, places).squeeze(-1))
    if raw:
        _store_raw_logprobs(values, places, gathered[1].squeeze(-1), drawn)
    if failed is not None:
        tokens.masked_fill_(failed, 0)
        if raw:
            drawn.masked_fill_(failed, -math.inf)


def _draw_from_whole_rows(
    shard: Tensor,
    sizes: list[int],
    group: dist.ProcessGroup,
    options: Options,
    edits: tuple[Any, ...],
    tokens: Tensor,
    logprobs: Tensor | None,
) -> None:
    widest, vocab_size = max(sizes), sum(sizes)
    (shards,), options = _exchange([_widened(shard, widest, -math.inf)], options, group)
    if sizes == _cut([widest] * len(sizes), vocab_size):  # no gaps, so one copy joins them
        rows = shards.flatten(-2)[..., :vocab_size]
    else:
        rows = torch.cat([shards[..., rank, :size] for rank, size in enumerate(sizes)], -1)
    SAMPLE.run(SAMPLE_NAMES, (rows.dtype, len(edits) > 0), rows, logprobs, tokens, *options, *edits)


def _replace_history(logprobs: Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling():
        writes.replace_history(logprobs)
    elif logprobs.requires_grad and not logprobs.is_leaf:  # Dynamo cannot look at a view's base
        logprobs.copy_(logprobs.detach())


def _candidates(shard: Tensor, count: int, start: int) -> tuple[Tensor, Tensor]:
    """The shard's best logits, sorted, and their int32 tokens. Token 0 at -inf fills what a short shard lacks."""
    found = min(count, shard.shape[-1])
    values, ids = shard, shard.new_empty((*shard.shape[:-1], found), dtype=torch.int32)
    if found:
        values, columns = topk(shard, found)
        torch.add(columns, start, out=ids)
    return _widened(values, count, -math.inf), _widened(ids, count, 0)


def _widened(rows: Tensor, width: int, filler: float) -> Tensor:
    missing = width - rows.shape[-1]
    return torch.constant_pad_nd(rows, (0, missing), filler) if missing else rows


def _logprob_of_best(shard: Tensor) -> Tensor:
    """The shard's normaliser, [..., 1]. Unlike a logsumexp, it is not rounded away beside a huge logit."""
    if not shard.shape[-1]:
        return shard.new_full((*shard.shape[:-1], 1), -math.inf, dtype=torch.float32)
    return sampling.sample(shard, temperature=0.0, raw_logprobs=True)[1].unsqueeze(-1)


def _store_raw_logprobs(candidates: Tensor, places: Tensor, logprobs_of_best: Tensor, logprobs: Tensor) -> None:
    """Each shard weighs as much as its best token, divided by that token's share of the shard."""
    scores = candidates.float().nan_to_num(-math.inf, LARGEST_FLOAT32, -math.inf)
    exponents = scores - scores.amax(-1, keepdim=True)
    best = exponents[..., :: exponents.shape[-1] // logprobs_of_best.shape[-1]]
    total = (best - logprobs_of_best).exp_().nansum(-1)  # NaN is a shard with nothing above -inf
    drawn = exponents.gather(-1, places).squeeze(-1) - total.log_()
    # NaN is a row with nothing above -inf. Only that may give -inf, and a difference that overflowed may not.
    torch.nan_to_num(drawn, nan=-math.inf, neginf=-LARGEST_FLOAT32, out=logprobs)


def _exchange(parts: list[Tensor], options: Options, group: dist.ProcessGroup) -> tuple[list[Tensor], Options]:
    """Gathers each [..., n] part into [..., ranks, n], and gives the options the first rank's entropy.

    All travel as one message of bytes. Larger items must come first, so that each part is aligned.
    """
    sent = [options.entropy, *parts] if isinstance(options.entropy, Tensor) else parts
    pieces = [_as_bytes(part) for part in sent]
    lengths = [piece.numel() for piece in pieces]
    slack = -sum(lengths) % 16 + (16 if tracers.is_traced(parts[0]) else 0)  # a size of 0 would need its own graph
    message = torch.cat([*pieces, pieces[0].new_empty(slack)])
    messages = message.new_empty(group.size() * message.numel())
    all_gather = dist.all_gather_single if hasattr(dist, "all_gather_single") else dist.all_gather_into_tensor
    all_gather(messages, message, group=group)  # torch 2.13 warns of the old name, and 2.11 lacks the new

    pieces = list(messages.view(group.size(), -1).split([*lengths, slack], 1)[:-1])
    if isinstance(options.entropy, Tensor):
        options = options._replace(entropy=pieces.pop(0)[0].view(torch.int64))
    stacks = [piece.view(part.dtype).view(-1, *part.shape) for piece, part in zip(pieces, parts, strict=True)]
    return [stack.movedim(0, -2) for stack in stacks], options


def _as_bytes(part: Tensor) -> Tensor:
    # A lone element may keep any stride, which a new last dimension mends. Inductor would give that one stride 0.
    flat = part.contiguous().view(-1)
    return (flat if tracers.is_traced(part) else flat.unsqueeze(-1)).view(torch.uint8).view(-1)


def _own_group(group: object) -> dist.ProcessGroup:
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError("group must be given, or torch.distributed.init_process_group called first")
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group must include this rank, got one that does not")
    raise TypeError(f"group must be a torch.distributed.ProcessGroup, got {type(group).__name__}")


def _real_sizes(shard_sizes: object, vocab_size: object, ranks: int) -> list[int]:
    """How many tokens each rank holds that are not padding."""
    if not isinstance(shard_sizes, (list, tuple)):
        raise TypeError(f"shard_sizes must be a list or tuple of integers, got {type(shard_sizes).__name__}")
    if len(shard_sizes) != ranks:
        raise ValueError(f"shard_sizes must have a size for each of the group's {ranks} ranks, got {len(shard_sizes)}")
    sizes = [arguments.integer("each of shard_sizes", size, 0, LARGEST_INT64) for size in shard_sizes]
    if vocab_size is None:
        arguments.integer("the sum of shard_sizes", sum(sizes), 1, MAX_COLUMNS)
        return sizes
    most = min(sum(sizes), MAX_COLUMNS)
    limit = " (the sum of shard_sizes)" if most < MAX_COLUMNS else ""
    return _cut(sizes, arguments.integer("vocab_size", vocab_size, 1, most, limit))


def _cut(sizes: list[int], vocab_size: int) -> list[int]:
    ends = [min(end, vocab_size) for end in itertools.accumulate([0, *sizes])]
    return [end - start for start, end in itertools.pairwise(ends)]


def _without_padding(logits: Tensor, size: int) -> Tensor:
    if arguments.columns("logits", arguments.float_tensor("logits", logits)) < size:
        raise ValueError(f"logits must have a column for each of this rank's {size} tokens, got {list(logits.shape)}")
    if logits.is_meta:
        raise ValueError("logits must be on the CPU or a GPU, got meta")
    return logits.detach()[..., :size]


def _max_kept(temperature: float | Tensor, top_k: int | Tensor, max_top_k: object) -> int:
    """How many tokens a row can keep, as far as the host knows. 0 or less is all."""
    bound = 0 if max_top_k is None else arguments.integer("max_top_k", max_top_k, 1, LARGEST_INT64)
    if not isinstance(temperature, Tensor) and temperature == 0:
        return 1
    if isinstance(top_k, Tensor):
        return bound
    return arguments.integer("top_k", top_k, 1, bound, " (max_top_k)") if bound else top_k


def _check_tensors(values: tuple[Any, ...], vocab_size: int) -> None:
    """The module checks them too, but only after the collective. A graph leaves it to that: its sizes may change."""
    if tracers.is_traced(values[0]):
        return
    tensors = SAMPLE.tensors(SAMPLE_NAMES, values)
    try:
        SampleArgs.of_call(values).check_draw(vocab_size)
    except (TypeError, ValueError) as error:
        raise arguments.reword(error, SAMPLE_NAMES, tensors) from None
