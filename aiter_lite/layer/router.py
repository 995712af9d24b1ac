"""`Router`: the routing operators with one layer's options."""

from typing import Any, Self

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.ops.fused import functions as fused
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import SCORES, check_groups, check_k
from aiter_lite.ops.routing.functions import NAMES, route_with
from aiter_lite.ops.routing.placement import NAMES as PLACEMENT_NAMES
from aiter_lite.ops.routing.placement import Placement, check_tables

_OPTIONS = (
    *("score", "bias", "renormalize", "scale", "num_groups", "topk_groups", "softcap", "index_dtype"),
    *("num_shared_experts", "hash_table", "shared_weight", "placement"),
)


class Router:
    """`route`, `gate` and `route_and_align` with one layer's options, checked once.

    `num_experts` counts the routed experts, so without `shared_weight` the logits have `num_shared_experts` more
    columns. The router refers to `bias`, `hash_table` and the tensors of `placement`, so it sees updates made in place.
    """

    def __init__(
        self,
        num_experts: int,
        k: int,
        *,
        score: str = "softmax",
        bias: Tensor | None = None,
        renormalize: bool = False,
        scale: float = 1.0,
        num_groups: int = 1,
        topk_groups: int = 1,
        index_dtype: torch.dtype = torch.int32,
        softcap: float = 0.0,
        num_shared_experts: int = 0,
        hash_table: Tensor | None = None,
        shared_weight: float | None = None,
        placement: Placement | None = None,
    ) -> None:
        bias, hash_table = cupy_arrays.as_tensor("bias", bias), cupy_arrays.as_tensor("hash_table", hash_table)
        self.num_experts = arguments.integer("num_experts", num_experts, 1, MAX_EXPERTS)
        self.k = check_k("k", k, self.num_experts)
        self.score = arguments.one_of("score", score, SCORES)
        self.bias = bias
        self.renormalize = arguments.flag("renormalize", renormalize)
        self.scale = arguments.finite("scale", scale)
        if isinstance(placement, Placement):
            placement = Placement._make(map(cupy_arrays.as_tensor, PLACEMENT_NAMES.values(), placement))
        extras = call.extras(
            NAMES, "route", num_groups, topk_groups, None, None, None, softcap, shared_weight, placement
        )
        self.num_groups, self.topk_groups, self.softcap = *extras.fields[:2], float(softcap)
        self.index_dtype = arguments.one_of("index_dtype", index_dtype, arguments.INDEX_DTYPES)
        self.num_shared_experts = call.check_shared(num_shared_experts, shared_weight is not None)
        self.hash_table = hash_table
        self.shared_weight = None if shared_weight is None else float(shared_weight)
        self.placement = extras.placement
        if self.placement:
            check_tables(self.placement, self.num_experts)
        if bias is not None and arguments.float_tensor("bias", bias).shape != (num_experts,):
            raise ValueError(f"bias must have shape [{num_experts}], a value for each expert, got {list(bias.shape)}")
        if hash_table is not None and arguments.id_tensor("hash_table", hash_table).shape[1:] != (k,):
            raise ValueError(
                f"hash_table must have shape [V, {k}], a row of k experts for each token, got {list(hash_table.shape)}"
            )
        check_groups(NAMES, self.num_experts, self.k, self.num_groups, self.topk_groups, hash_table is not None)

    @classmethod
    def from_config(cls, config: object, **options: Any) -> Self:
        """The router of a model's MoE layers, with any factor that the model puts on its routed experts as `scale`.

        It has the routed experts alone, unless `options` ask for shared ones. Raises ValueError for a dense model, and
        for a family that is unknown or that `route` cannot express.

        Args:
            config: a transformers config, a dict, or the path of a config.json, of Mistral's params.json or of a
                folder with either.
            options: `Router`'s keywords, which replace the config's. A model with a learned bias needs its layer's as
                `bias`, and a hash layer of DeepSeek-V4 needs `hash_table` instead. With `shared_weight`, the config
                gives `num_shared_experts`.
        """
        from aiter_lite.layer import hf_config  # here, so that `import aiter_lite` does not pay for it

        return cls(**hf_config.router_arguments(config, options))

    def __call__(
        self,
        logits: Tensor,
        is_padding: Tensor | None = None,
        out: tuple[Tensor, Tensor] | None = None,
        *,
        num_valid: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(logits, Tensor) and cupy_arrays.is_array(logits):
            return cupy_arrays.call(Router.__call__, logits, locals())
        self._check_logits(logits)
        extras, table, shared, placement = None, self.hash_table, self.num_shared_experts, self.placement
        if self.num_groups > 1 or self.softcap or shared or placement or not (num_valid is table is token_ids is None):
            groups, best, cap, weight = self.num_groups, self.topk_groups, self.softcap, self.shared_weight
            extras = call.extras(NAMES, "route", groups, best, num_valid, table, token_ids, cap, weight, placement)
        k, score, bias, renormalize, scale = self.k, self.score, self.bias, self.renormalize, self.scale
        return route_with(logits, k, score, bias, renormalize, scale, is_padding, self.index_dtype, out, shared, extras)

    def gate(self, hidden: Tensor, weight: Tensor, **per_call: Any) -> tuple[Tensor, ...]:
        """`gate` with this layer's options. `per_call` has its others, such as `block_size`, `is_padding` and `out`."""
        rows = cupy_arrays.as_tensor("weight", weight)
        if arguments.tensor("weight", rows).shape[:1] != (self._columns,):
            raise ValueError(f"weight must have shape [{self._columns}, H], got {list(rows.shape)}")
        return fused.gate(hidden, weight, self.k, **self._options_with(per_call))

    def route_and_align(
        self, logits: Tensor, block_size: int, **per_call: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """`route_and_align` with this layer's options. `per_call` has its others, such as `expert_map` and `out`."""
        self._check_logits(cupy_arrays.as_tensor("logits", logits))
        return fused.route_and_align(logits, self.k, block_size, **self._options_with(per_call))

    def __repr__(self) -> str:
        options = [f"{name}={_described(value)}" for name, value in self._options().items()]
        return f"Router({self.num_experts}, {self.k}, {', '.join(options)})"

    @property
    def _columns(self) -> int:
        return self.num_experts + (self.num_shared_experts if self.shared_weight is None else 0)

    def _check_logits(self, logits: Tensor) -> None:
        if not (isinstance(logits, Tensor) and logits.ndim and logits.shape[-1] == self._columns):
            shape = list(arguments.tensor("logits", logits).shape)
            raise ValueError(f"logits must have shape [..., {self._columns}], got {shape}")

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _options_with(self, per_call: dict[str, Any]) -> dict[str, Any]:
        if own := [name for name in per_call if name in _OPTIONS]:
            raise TypeError(f"{own[0]} is an option of the Router, and not of one call")
        return self._options() | per_call


def _described(value: object) -> str:
    if isinstance(value, Placement):
        return f"<{value.num_physical} physical experts>"
    return f"<{value.dtype} on {value.device}>" if isinstance(value, Tensor) else repr(value)
