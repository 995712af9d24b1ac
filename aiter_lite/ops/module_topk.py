"""The one path from every routing entry point into module_topk or module_gate: a dict lookup, then a native call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from aiter_lite.dispatch import Routing
from aiter_lite.ops import arguments, loading, tracing, writes
from aiter_lite.ops.arguments import ORDINARY
from aiter_lite.ops.module_gate import MOST_EXPERTS, Gate, check_groups
from aiter_lite.ops.tracers import dispatch_modes, function_modes, in_transform, is_traced, refuse_unsupported

SCORES = ("softmax", "sigmoid", "sqrtsoftplus", "identity")

_loaded: dict[tuple[object, ...], Callable[..., None]] = {}
_had_spare_columns = False  # few programs do, so the rest need not pay for looking at the weights' shape


def run(
    names: Mapping[str, str],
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
    gate: Gate | None = None,
    spare_columns: bool = False,
) -> None:
    """Routes into the outputs. `names` holds the caller's name for each argument, for errors.

    k defaults to the width of `ids`, and `sources` is token_expert_indices. With `spare_columns`, `weights` may
    be wider than the results. The caller has checked `scale`, `num_shared` and that `k` is a positive int. What selects
    a module is checked on its first use, and the module checks the tensors on every call.
    """
    global _had_spare_columns
    # The guard only spares ordinary calls some time. torch.jit.trace slips by it, but makes a key that has no module.
    if (is_dynamo_compiling() or dispatch_modes() or function_modes() or in_transform()) and is_traced(logits):
        if spare_columns:
            weights = _own_columns(names, weights, ids, k, num_shared)
        tensors = _by_role(logits, weights, ids, sources, padding, bias, gate)
        return _trace(names, tensors, score, k, renormalize, scale, zero_padded_weights, num_shared, gate)
    try:
        bias_dtype = None if bias is None else bias.dtype
        width = k or ids.shape[-1]
        steps = gate and (gate[:3], gate.softcap > 0, gate.hash_table is None, gate.num_valid is None)
        key = (logits.device, logits.dtype, logits.shape[-1], width, score, renormalize, bias_dtype, num_shared, steps)
        if spare_columns and _had_spare_columns and weights.shape[-1] > width + num_shared:
            weights = weights[..., : width + num_shared]
        # DLPack would let through other libraries' arrays and fake tensors, and drops the sign of a negated view.
        plain = (
            type(logits) is type(weights) is type(ids) is Tensor
            and (sources is None or type(sources) is Tensor)
            and (padding is None or type(padding) is Tensor)
            and (bias is None or (type(bias) in ORDINARY and not bias.is_neg()))
            and not (logits.is_neg() or weights.is_neg())
        )
        module = _loaded.get(key) if plain else None
    except (AttributeError, IndexError, RuntimeError, TypeError):
        module = None  # _check names the cause
    if module is None:
        refuse_unsupported()
        tensors = _by_role(logits, weights, ids, sources, padding, bias, gate)
        routing = _check(names, tensors, score, k, renormalize, num_shared, gate)
        module = _loaded[key] = _loaded.get(key) or loading.load(routing, logits.device, names["logits"])
    try:
        if gate is None:
            module(logits, weights, ids, sources, padding, bias, scale, zero_padded_weights)
        else:
            module(logits, weights, ids, sources, padding, bias, scale, zero_padded_weights, *gate[3:])
    except Exception as error:
        failure = error
    else:
        _increment_version((weights, ids) if sources is None else (weights, ids, sources))  # as `writes.announce` does
        return writes.replace_history(weights) if weights.requires_grad or forward_ad._current_level >= 0 else None
    tensors = _by_role(logits, weights, ids, sources, padding, bias, gate)
    # A sparse or meta tensor fails before it reaches the module's own checks.
    _check(names, tensors, score, k, renormalize, num_shared, gate)
    if spare_columns and (own := _own_columns(names, weights, ids, k, num_shared)) is not weights:
        _had_spare_columns = True
        options = (k, renormalize, sources, bias, padding, scale, zero_padded_weights, num_shared, gate)
        return run(names, score, logits, own, ids, *options)
    raise arguments.reword(failure, names, tensors)


def count_experts(name: str, logits: Any, num_shared: int = 0) -> int:
    shape = arguments.float_tensor(name, logits).shape
    count = (shape[-1] if shape else arguments.columns(name, logits)) - num_shared
    if not 1 <= count <= MOST_EXPERTS:
        shared = f", besides {num_shared} shared" if num_shared else ""
        raise ValueError(f"{name} must have 1 to {MOST_EXPERTS} experts{shared}, got shape {list(logits.shape)}")
    return count


def count_shared(name: str, logits: Any, num_shared_experts: Any) -> int:
    """Checks a number of shared experts that take the last columns of the logits."""
    columns = arguments.columns(name, arguments.float_tensor(name, logits))
    return arguments.integer("num_shared_experts", num_shared_experts, 0, min(max(columns - 1, 0), MOST_EXPERTS))


def check_k(name: str, k: object, num_experts: int) -> int:
    return arguments.integer(name, k, 1, num_experts, " (the number of experts)")


def empty_outputs(logits: Tensor, width: int, index_dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    shape, device = (*logits.shape[:-1], width), logits.device
    weights = torch.empty(*shape, dtype=torch.float32, device=device)
    return weights, torch.empty(*shape, dtype=index_dtype, device=device)


def _own_columns(names: Mapping[str, str], weights: Tensor, ids: Tensor, k: int | None, num_shared: int) -> Tensor:
    width = (k or arguments.columns(names["ids"], ids)) + num_shared
    return weights[..., :width] if arguments.columns(names["weights"], weights) > width else weights


def _by_role(
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    sources: Tensor | None,
    padding: Tensor | None,
    bias: Tensor | None,
    gate: Gate | None,
) -> dict[str, Tensor]:
    optional = {"sources": sources, "padding": padding, "bias": bias}
    if gate:
        optional |= {"num_valid": gate.num_valid, "hash_table": gate.hash_table, "token_ids": gate.token_ids}
    passed = {role: value for role, value in optional.items() if value is not None}
    return {"logits": logits, "weights": weights, "ids": ids} | passed


def _check(
    names: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    score: str,
    k: int | None,
    renormalize: bool,
    num_shared: int,
    gate: Gate | None,
) -> Routing:
    logits, bias = tensors["logits"], tensors.get("bias")
    num_experts = count_experts(names["logits"], logits, 0 if gate and gate.dialect == "sglang" else num_shared)
    arguments.same_device(names, tensors)
    if k is None:
        names = {**names, "k": f"k, the last dimension of {names['ids']},"}
        k = arguments.columns(names["ids"], tensors["ids"])
    check_k(names.get("k", "k"), k, num_experts)
    arguments.one_of(names.get("score", "score"), score, SCORES)
    renormalize = arguments.flag(names.get("renormalize", "renormalize"), renormalize)
    bias_dtype = None if bias is None else arguments.float_tensor(names["bias"], bias).dtype
    score = SCORES[SCORES.index(score)]  # a str enum would render as its name
    routing = Routing(logits.dtype, num_experts, k, score, renormalize, bias_dtype, num_shared)
    if gate is None:
        return routing
    check_groups(names, gate, num_experts, k)
    return routing._replace(
        num_groups=gate.num_groups,
        topk_groups=gate.topk_groups,
        capped=gate.softcap > 0,
        hashed="hash_table" in tensors,
        counted="num_valid" in tensors,
        dialect=gate.dialect,
    ).without_idle_groups()


def _trace(
    names: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    score: str,
    k: int | None,
    renormalize: bool,
    scale: float,
    zero_padded_weights: bool,
    num_shared: int,
    gate: Gate | None,
) -> None:
    arguments.one_of(names.get("score", "score"), score, SCORES)
    _op(
        tracing.pack(names),
        *tracing.operands(names, tensors, _ROLES),
        SCORES[SCORES.index(score)],
        k,
        arguments.flag(names.get("renormalize", "renormalize"), renormalize),
        scale,
        zero_padded_weights,
        num_shared,
        *(() if gate is None else (gate.dialect, gate.num_groups, gate.topk_groups, gate.softcap, gate.shared_weight)),
    )


def _replay(
    names: str,
    logits: Tensor,
    weights: Tensor,
    ids: Tensor,
    sources: Tensor | None,
    padding: Tensor | None,
    bias: Tensor | None,
    num_valid: Tensor | None,
    hash_table: Tensor | None,
    token_ids: Tensor | None,
    score: str,
    k: int | None,
    renormalize: bool,
    scale: float,
    zero_padded_weights: bool,
    num_shared: int,
    dialect: str | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    softcap: float = 0.0,
    shared_weight: float = 0.0,
) -> None:
    gate = None
    if dialect is not None:
        gate = Gate(dialect, num_groups, topk_groups, num_valid, hash_table, token_ids, softcap, shared_weight)
    options = (k, renormalize, sources, bias, padding, scale, zero_padded_weights, num_shared, gate)
    run(tracing.unpack(names), score, logits, weights, ids, *options)


_ROLES = ("logits", "weights", "ids", "sources", "padding", "bias", "num_valid", "hash_table", "token_ids")
_op = tracing.define(
    "route",
    "str names, Tensor logits, Tensor(a!) weights, Tensor(b!) ids, Tensor(c!)? sources, Tensor? padding, "
    "Tensor? bias, Tensor? num_valid, Tensor? hash_table, Tensor? token_ids, str score, SymInt? k, bool renormalize, "
    "float scale, bool zero_padded_weights, SymInt num_shared, str? dialect=None, SymInt num_groups=1, "
    "SymInt topk_groups=1, float softcap=0.0, float shared_weight=0.0",
    _replay,
)
