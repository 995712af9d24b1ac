"""The path from `gate` and `route_and_align` into module_fused, or into their two steps where that does not serve."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from aiter_lite.dispatch import Fusing, Routing
from aiter_lite.ops import arguments, loading, module_align, module_gate, module_topk, routing, tracers, tracing, writes

# Above so many values of the weight, the gate's `most_rows` shrinks in proportion. Few experts count as FEWEST_COLUMNS,
# since they leave most of the GPU idle.
TABLE_WEIGHTS, FEWEST_COLUMNS = 2**20, 128
_MAIL_BYTES = 64  # for each logit: MAX_SLICES halves of a PartialSums, in kernels/fused/jobs.h
# For so few rows a CPU widens the weight in pieces of so many values, which stay in its cache.
_FEW_ROWS, _PIECE = 8, 2**18

_PROJECTION_NAMES = {"hidden": "hidden", "weight": "weight", "linear_bias": "linear_bias"}
_GATE_NAMES = routing.NAMES | _PROJECTION_NAMES
_AFTER_GEMM_NAMES = routing.NAMES | {"logits": "the logits"}
_ALIGN_NAMES = routing.NAMES | {"expert_map": "expert_map", "sorted_ids": "out[2]", "block_experts": "out[3]"}
_ALIGN_NAMES |= {"padded_total": "out[4]"}
_ROUTED_ROLES = ("weights", "ids", "padding", "bias", "num_valid", "hash_table", "token_ids")
_GATE_ROLES = (*_PROJECTION_NAMES, "logits")
_ALIGN_ROLES = ("logits", "expert_map", "sorted_ids", "block_experts", "padded_total")
_WRITTEN_ROLES = ("sorted_ids", "block_experts", "padded_total", "weights", "ids")


class Routed(NamedTuple):
    """The arguments of the routing step, but for its logits. They are flat, so that a graph can hold them."""

    weights: Tensor
    ids: Tensor
    padding: Tensor | None
    bias: Tensor | None
    num_valid: Tensor | None
    hash_table: Tensor | None
    token_ids: Tensor | None
    score: str
    k: int
    renormalize: bool
    scale: float
    num_shared: int
    num_groups: int
    topk_groups: int
    softcap: float

    @staticmethod
    def checked(
        weights: Any,
        ids: Any,
        padding: Any,
        bias: Any,
        score: Any,
        k: int,
        renormalize: Any,
        scale: Any,
        num_shared: int,
        steps: module_gate.Gate,
    ) -> "Routed":
        """Checks the types. The modules check the rest."""
        if type(score) is not str or score not in module_topk.SCORES:
            arguments.one_of("score", score, module_topk.SCORES)
            score = module_topk.SCORES[module_topk.SCORES.index(score)]
        return Routed(
            arguments.tensor("out[0]", weights),
            arguments.tensor("out[1]", ids),
            None if padding is None else arguments.tensor("is_padding", padding),
            None if bias is None else arguments.float_tensor("bias", bias),
            steps.num_valid,
            steps.hash_table,
            steps.token_ids,
            score,
            k,
            renormalize if type(renormalize) is bool else arguments.flag("renormalize", renormalize),
            arguments.finite("scale", scale),
            num_shared,
            steps.num_groups,
            steps.topk_groups,
            steps.softcap,
        )

    def shape(self, dtype: torch.dtype, columns: int) -> tuple[Any, ...]:
        """The fields of a Routing. Every call looks them up, and a plain tuple is quicker to make."""
        bias, experts = None if self.bias is None else self.bias.dtype, columns - self.num_shared
        plain = (dtype, experts, self.k, self.score, self.renormalize, bias, self.num_shared)
        flags = (self.softcap > 0, self.hash_table is not None, self.num_valid is not None)
        return (*plain, self.num_groups, self.topk_groups, *flags, "route")

    def steps(self) -> module_gate.Gate:
        tensors = (self.num_valid, self.hash_table, self.token_ids)
        return module_gate.Gate("route", self.num_groups, self.topk_groups, *tensors, self.softcap)

    def native(self) -> tuple[object, ...]:
        """What follows the logits in kernels/routing/call.h."""
        plain = (self.weights, self.ids, None, self.padding, self.bias, self.scale, True)
        return (*plain, self.num_valid, self.hash_table, self.token_ids, self.softcap, 0.0)

    def run(self, names: Mapping[str, str], logits: Tensor) -> None:
        options = (self.k, self.renormalize, None, self.bias, self.padding, self.scale, True, self.num_shared)
        plain = self.num_groups == 1 and self.num_shared == self.softcap == 0
        steps = None if plain and self.num_valid is self.hash_table is None else self.steps()
        module_topk.run(names, self.score, logits, self.weights, self.ids, *options, steps)


class _Plan(NamedTuple):
    most_rows: int  # that the module takes
    module: Callable[..., Any] | None


_loaded: dict[tuple[tuple[Any, ...], torch.device], _Plan] = {}


def check_projection(hidden: Any, weight: Any, linear_bias: Any) -> int:
    """Returns the number of logits for a token."""
    depth = arguments.columns("hidden", arguments.float_tensor("hidden", hidden))
    shape = arguments.float_tensor("weight", weight).shape
    if len(shape) != 2 or shape[1] != depth:
        raise ValueError(f"weight must have shape [E, {depth}], as hidden has {depth} columns, got {list(shape)}")
    if linear_bias is not None and arguments.float_tensor("linear_bias", linear_bias).shape != shape[:1]:
        raise ValueError(
            f"linear_bias must have shape [{shape[0]}], a value for each row of weight, got {list(linear_bias.shape)}"
        )
    return shape[0]


def empty_logits(hidden: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(*hidden.shape[:-1], columns, dtype=dtype, device=hidden.device)


def gate(
    hidden: Tensor,
    weight: Tensor,
    linear_bias: Tensor | None,
    logits: Tensor | None,
    logits_dtype: torch.dtype,
    routed: Routed,
) -> None:
    """`logits`, if they are wanted, come from `empty_logits`."""
    if tracers.is_traced(hidden):
        tensors = _by_role(_GATE_ROLES, (hidden, weight, linear_bias, logits), routed)
        operands = tracing.operands(_GATE_NAMES, tensors, (*_GATE_ROLES, *_ROUTED_ROLES))
        return _gate_op(logits_dtype, *operands, *routed[len(_ROUTED_ROLES) :])
    (columns, depth), device = weight.shape, hidden.device
    fusing = ("gate", routed.shape(logits_dtype, columns), hidden.dtype, weight.dtype)
    most_rows, module = _loaded.get((fusing, device)) or _load(fusing, device, "hidden", routed)
    rows, weights = depth and hidden.numel() // depth, max(columns, FEWEST_COLUMNS) * depth
    if module and 0 < rows * max(weights, TABLE_WEIGHTS) <= most_rows * TABLE_WEIGHTS:
        mail = torch.empty(rows * (columns + 1) * _MAIL_BYTES, dtype=torch.uint8, device=device)
        try:
            served = module(hidden, *routed.native(), weight, linear_bias, logits, mail)
        except Exception as error:
            raise _named(error, _GATE_NAMES, _by_role(_GATE_ROLES, (hidden, weight, linear_bias), routed)) from None
        if served:
            return writes.announce((routed.weights, routed.ids))
    _check_together(_GATE_NAMES, _GATE_ROLES, (hidden, weight, linear_bias), routed)
    logits = empty_logits(hidden, columns, logits_dtype) if logits is None else logits
    _project(hidden, weight, linear_bias, logits)
    routed.run(_AFTER_GEMM_NAMES, logits)


def route_and_align(
    logits: Tensor,
    expert_map: Tensor | None,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_total: Tensor,
    block_size: int,
    routed: Routed,
    given: bool = True,
) -> None:
    """For a `block_size` that `module_align.count_blocks` has passed. Outputs need checks only if they were `given`."""
    if expert_map is not None:
        expert_map = arguments.tensor("expert_map", expert_map).contiguous()
    outputs = (sorted_ids, block_experts, padded_total)
    if given:
        for role, output in zip(_ALIGN_ROLES[2:], outputs, strict=True):
            arguments.tensor(_ALIGN_NAMES[role], output)
    if tracers.is_traced(logits):
        tensors = _by_role(_ALIGN_ROLES, (logits, expert_map, *outputs), routed)
        operands = tracing.operands(_ALIGN_NAMES, tensors, (*_ALIGN_ROLES, *_ROUTED_ROLES))
        return _align_op(block_size, *operands, *routed[len(_ROUTED_ROLES) :])
    columns, device = logits.shape[-1], logits.device
    fusing, rows = ("route_and_align", routed.shape(logits.dtype, columns)), logits.numel() // columns
    most_rows, module = _loaded.get((fusing, device)) or _load(fusing, device, "logits", routed)
    if module and 0 < rows <= most_rows:
        try:
            served = module(logits, *routed.native(), expert_map, *outputs, None, columns, block_size, False)
        except Exception as error:
            raise _named(error, _ALIGN_NAMES, _by_role(_ALIGN_ROLES, (logits, expert_map, *outputs), routed)) from None
        if served:
            return writes.announce((routed.weights, routed.ids, *outputs)) if given else None
    if given or expert_map is not None:
        _check_together(_ALIGN_NAMES, _ALIGN_ROLES, (logits, expert_map, *outputs), routed)
    aligning = (_ALIGN_NAMES, routed.ids, columns, block_size, expert_map, outputs)
    if given and routed.ids.numel() == rows * (routed.k + routed.num_shared):  # or else routing refuses them
        module_align.check_before_routing(*aligning, routed.weights)
    routed.run(_ALIGN_NAMES, logits)
    module_align.align_after_routing(*aligning)


def _check_together(names: Mapping[str, str], roles: tuple[str, ...], own: tuple[Any, ...], routed: Routed) -> None:
    """What one launch checks and neither of two steps can: all is on one device, and no output lies in an input."""
    tensors = [tensor for tensor in own + routed[: len(_ROUTED_ROLES)] if tensor is not None]
    if len({each.device for each in tensors}) == 1 and _have_separate_storages(tensors):
        return
    from aiter_lite.fallback.checks import Call

    by_role = _by_role(roles, own, routed)
    try:
        call = Call(1, **by_role)
        for role in _WRITTEN_ROLES:
            if role in by_role and by_role[role].numel():
                call.check_apart(role)
    except ValueError as error:
        raise _named(error, names, by_role) from None


def _have_separate_storages(tensors: list[Tensor]) -> bool:
    storages = set(map(Tensor.untyped_storage, tensors))
    if len(storages) < len(tensors):
        return False
    # One that cannot be resized may borrow another's memory, as those of CuPy's and NumPy's arrays do.
    if all(map(UntypedStorage.resizable, storages)) or not (tensors[0].is_cpu or tensors[0].is_cuda):
        return True
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    return all(start + size <= next_start for (start, size), (next_start, _) in pairwise(spans))


def _load(fusing: tuple[Any, ...], device: torch.device, argument: str, routed: Routed) -> _Plan:
    """Builds the modules of the two steps as well, so that no later batch size has to."""
    operator, fields, *dtypes = fusing
    router = Routing(*fields)
    module_gate.check_groups(routing.NAMES, routed.steps(), router.num_experts, routed.k)
    shape = Fusing(operator, router.without_idle_groups(), *dtypes)
    for step in shape.steps():
        loading.load(step, device, argument)
    if not (most_rows := loading.most_fused_rows(shape, device)):
        loading.record(shape, device)
    plan = _loaded[fusing, device] = _Plan(most_rows, loading.load(shape, device, argument) if most_rows else None)
    return plan


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    """torch's GEMM. Every call has an `out`, which keeps autocast away."""
    rows, columns, out = _detached(hidden), _detached(weight).t(), logits
    bias = None if bias is None else _detached(bias)
    if rows.ndim != 2:
        out = logits.view(-1, len(weight))
        rows = rows.reshape(len(out), weight.shape[1])
    if hidden.dtype == weight.dtype == out.dtype and (bias is None or bias.dtype == out.dtype):
        torch.mm(rows, columns, out=out) if bias is None else torch.addmm(bias, rows, columns, out=out)
        return
    sums = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if hidden.dtype == weight.dtype != sums.dtype and _has_widening_gemm(hidden):
        torch.mm(rows, columns, sums.dtype, out=sums)
    elif weight.is_cpu and weight.dtype != sums.dtype and weight.numel() > _PIECE and len(rows) <= _FEW_ROWS:
        rows, width = rows.float(), max(_PIECE // len(columns), 1)
        for piece, its_sums in zip(columns.split(width, 1), sums.split(width, 1), strict=True):
            torch.mm(rows, piece.float(), out=its_sums)
    else:
        torch.mm(rows.float(), columns.float(), out=sums)
    if bias is not None:
        torch.add(sums, bias, out=out)
    elif sums is not out:
        out.copy_(sums)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _has_widening_gemm(hidden: Tensor) -> bool:
    """torch multiplies 16-bit floats into float32 on NVIDIA's GPUs, but bfloat16 only from sm_80 on."""
    return hidden.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(hidden.device)[0] >= 8


def _by_role(roles: tuple[str, ...], tensors: tuple[Tensor | None, ...], routed: Routed) -> dict[str, Tensor]:
    pairs = [*zip(roles, tensors, strict=False), *zip(_ROUTED_ROLES, routed, strict=False)]
    return {role: tensor for role, tensor in pairs if isinstance(tensor, Tensor)}


def _named(error: Exception, names: Mapping[str, str], tensors: Mapping[str, Tensor]) -> Exception:
    arguments.same_device(names, tensors)  # a meta tensor fails before it reaches the module's own checks
    return arguments.reword(error, names, tensors)


def _replay_gate(dtype: torch.dtype, hidden: Tensor, weight: Tensor, bias: Any, logits: Any, *routed: Any) -> None:
    check_projection(hidden, weight, bias)
    shape = (*hidden.shape[:-1], len(weight))
    if logits is not None and not (logits.shape == shape and logits.dtype == dtype and logits.is_contiguous()):
        raise ValueError(f"the logits must be contiguous, with shape {list(shape)} and dtype {dtype}")
    gate(hidden, weight, bias, logits, dtype, Routed(*routed))


def _replay_align(block_size: int, logits: Tensor, *others: Any) -> None:
    expert_map, sorted_ids, block_experts, padded_total = others[:4]
    routed = Routed(*others[4:])
    module_align.count_blocks(routed.ids, logits.shape[-1], block_size, "the ids")
    route_and_align(logits, expert_map, sorted_ids, block_experts, padded_total, block_size, routed)


_ROUTED_SCHEMA = (
    "Tensor(a!) weights, Tensor(b!) ids, Tensor? padding, Tensor? bias, Tensor? num_valid, Tensor? hash_table, "
    "Tensor? token_ids, str score, SymInt k, bool renormalize, float scale, SymInt num_shared, SymInt num_groups, "
    "SymInt topk_groups, float softcap"
)
_gate_op = tracing.define(
    "gate",
    f"ScalarType logits_dtype, Tensor hidden, Tensor weight, Tensor? linear_bias, Tensor(c!)? logits, {_ROUTED_SCHEMA}",
    _replay_gate,
)
_align_op = tracing.define(
    "route_and_align",
    "SymInt block_size, Tensor logits, Tensor? expert_map, Tensor(c!) sorted_ids, Tensor(d!) block_experts, "
    f"Tensor(e!) padded_total, {_ROUTED_SCHEMA}",
    _replay_align,
)
