"""The one path from every router's signature to `route`'s operator. As the hottest, it spells `Operator.run` out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from aiter_lite.core import arguments, writes
from aiter_lite.core.arguments import MAX_EXPERTS, ORDINARY
from aiter_lite.core.fields import Names
from aiter_lite.core.tracers import dispatch_modes, function_modes, in_transform, is_traced
from aiter_lite.ops.routing import placement as placements
from aiter_lite.ops.routing.declaration import ROUTE, SCORES, count_experts, shared_have_logits
from aiter_lite.ops.routing.placement import Placement

MIN_CAP = 1e-30  # float32 must hold its inverse

_had_spare_columns = False  # few programs do, so the rest need not pay for looking at the weights' shape


class Extras(NamedTuple):
    """What a call adds to plain routing: the last fields of its key, and its last arguments."""

    fields: tuple[int, int, bool, bool, bool, str, bool, bool]
    args: tuple[Any, ...]
    placement: Placement | None  # whose fields would end the arguments


def extras(
    names: Names,
    dialect: str = "route",
    num_groups: Any = 1,
    topk_groups: Any = 1,
    num_valid: Any = None,
    hash_table: Any = None,
    token_ids: Any = None,
    softcap: Any = 0.0,
    shared_weight: Any = None,
    placement: Any = None,
) -> Extras:
    """Checks all that does not depend on the logits. The guards only spare ordinary values the full checks."""
    if type(num_groups) is not int or type(topk_groups) is not int or not 1 <= topk_groups <= num_groups:
        num_groups = arguments.integer(names["num_groups"], num_groups, 1, MAX_EXPERTS)
        topk_groups = arguments.integer(names["topk_groups"], topk_groups, 1, num_groups, f" ({names['num_groups']})")
    capped = False
    if (type(softcap) is not float or softcap) and (softcap := arguments.finite(names["softcap"], softcap)):
        if softcap < MIN_CAP:
            raise ValueError(f"{names['softcap']} must be at least {MIN_CAP}, or 0 for no cap, got {softcap}")
        capped = True
    if num_valid is not None:
        arguments.tensor(names["num_valid"], num_valid)
    if hash_table is not None or token_ids is not None:
        if hash_table is None or token_ids is None:
            given, missing = ("token_ids", "hash_table") if hash_table is None else ("hash_table", "token_ids")
            raise ValueError(f"{names[missing]} must be passed with {names[given]}, got None")
        arguments.tensor(names["hash_table"], hash_table)
        arguments.tensor(names["token_ids"], token_ids)
    weighted = shared_weight is not None and dialect == "route"
    shared_weight = arguments.finite("shared_weight", shared_weight) if weighted else shared_weight or 0.0
    if placed := placement is not None:
        placement = placements.checked(placement)
    fields = (num_groups, topk_groups, capped, hash_table is not None, num_valid is not None, dialect, weighted, placed)
    return Extras(fields, (num_valid, hash_table, token_ids, softcap, shared_weight), placement)


def run(
    names: Names,
    score: str,
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    k: int | None = None,
    renormalize: bool = False,
    sources: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    scale: float = 1.0,
    zero_padded_weights: bool = False,
    num_shared: int = 0,
    extras: Extras | None = None,
    spare_columns: bool = False,
) -> None:
    """Routes into the outputs. `names` holds the caller's name for each argument, for errors.

    k defaults to the width of `ids`, and `sources` is token_expert_indices. With `spare_columns`, `weights` may
    be wider than the results. The caller has checked `scale`, `num_shared` and that `k` is a positive int.
    """
    global _had_spare_columns
    # The guard only spares ordinary calls some time. torch.jit.trace slips by it, but makes a key that has no module.
    traced = (is_dynamo_compiling() or dispatch_modes() or function_modes() or in_transform()) and is_traced(logits)
    # DLPack would let through other libraries' arrays and fake tensors, and drops the sign of a negated view.
    if traced or not (
        type(logits) is type(weights) is type(ids) is Tensor
        and (sources is None or type(sources) is Tensor)
        and (padding is None or type(padding) is Tensor)
        and (bias is None or (type(bias) in ORDINARY and not bias.is_neg()))
        and not (logits.is_neg() or weights.is_neg())
    ):
        _check_tensors(names, k, logits, weights, ids, sources, padding, bias)
        # A graph holds no other types.
        score = arguments.one_of(names.get("score", "score"), score, SCORES)
        renormalize = arguments.flag(names.get("renormalize", "renormalize"), renormalize)
    try:
        experts, width = logits.shape[-1], k or ids.shape[-1]
    except (IndexError, RuntimeError):
        _check_tensors(names, k, logits, weights, ids, sources, padding, bias)
        raise
    if num_shared and (not extras or shared_have_logits(extras.fields)):
        experts -= num_shared
    if spare_columns and (traced or _had_spare_columns):
        weights = _own_columns(names, weights, width + num_shared)
    bias_dtype = None if bias is None else bias.dtype
    signature: Any = (logits.dtype, experts, width, score, renormalize, bias_dtype, num_shared)
    args: Any = (logits, weights, ids, sources, padding, bias, scale, zero_padded_weights)
    if extras:
        signature, args = signature + extras.fields, (*args, *extras.args, *(extras.placement or ()))
    if traced:
        return ROUTE.trace(names, signature, args)
    try:
        ROUTE.launch(names, signature, args)
    except ValueError:
        if not spare_columns or (own := _own_columns(names, weights, width + num_shared)) is weights:
            raise
        _had_spare_columns = True
        return ROUTE.run(names, signature, logits, own, *args[2:])
    _increment_version((weights, ids) if sources is None else (weights, ids, sources))
    if extras and extras.placement and extras.placement.load is not None:
        _increment_version((extras.placement.load,))
    if weights.requires_grad or forward_ad._current_level >= 0:
        writes.replace_history(weights)


def count_shared(name: str, logits: Any, num_shared_experts: Any, weighted: bool = False) -> int:
    columns = arguments.columns(name, arguments.float_tensor(name, logits))
    return check_shared(num_shared_experts, weighted, columns)


def check_shared(num_shared_experts: Any, weighted: bool, columns: int = MAX_EXPERTS + 1) -> int:
    """Unless they have one weight, shared experts take the last of the logits' columns."""
    if weighted:
        return arguments.integer("num_shared_experts", num_shared_experts, 1, MAX_EXPERTS, " with shared_weight")
    return arguments.integer("num_shared_experts", num_shared_experts, 0, min(max(columns - 1, 0), MAX_EXPERTS))


def empty_outputs(logits: Tensor, width: int, index_dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    shape, device = (*logits.shape[:-1], width), logits.device
    weights = torch.empty(*shape, dtype=torch.float32, device=device)
    return weights, torch.empty(*shape, dtype=index_dtype, device=device)


def _own_columns(names: Names, weights: Tensor, width: int) -> Tensor:
    return weights[..., :width] if arguments.columns(names["weights"], weights) > width else weights


def _check_tensors(names: Names, k: int | None, logits: Tensor, weights: Tensor, ids: Tensor, *others: object) -> None:
    """Whatever keeps a call from making its key, or from reaching the module's own checks."""
    if not arguments.tensor(names["logits"], logits).shape:
        count_experts(names["logits"], logits)
    ROUTE.tensors(names, (logits, weights, ids, *others))
    if k is None:
        arguments.columns(names["ids"], ids)
