"""`Router`: the routing operators with one layer's options."""

from typing import Any, Self

import torch
from torch import Tensor

from aiter_lite.core import arguments, cupy_arrays
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.layer import hf_config
from aiter_lite.ops.routing import call
from aiter_lite.ops.routing.declaration import SCORES, check_groups, check_k
from aiter_lite.ops.routing.functions import NAMES, route_with


class Router:
    """`route` with one layer's options, checked once.

    `num_experts` counts the routed experts, so the logits have `num_shared_experts` more columns. The router refers
    to `bias` and `hash_table`, so it sees updates made in place.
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
    ) -> None:
        bias, hash_table = cupy_arrays.as_tensor("bias", bias), cupy_arrays.as_tensor("hash_table", hash_table)
        self.num_experts = arguments.integer("num_experts", num_experts, 1, MAX_EXPERTS)
        self.k = check_k("k", k, self.num_experts)
        self.score = arguments.one_of("score", score, SCORES)
        self.bias = bias
        self.renormalize = arguments.flag("renormalize", renormalize)
        self.scale = arguments.finite("scale", scale)
        extras = call.extras(NAMES, "route", num_groups, topk_groups, softcap=softcap)
        self.num_groups, self.topk_groups, self.softcap = *extras.fields[:2], float(softcap)
        self.index_dtype = arguments.one_of("index_dtype", index_dtype, arguments.INDEX_DTYPES)
        self.num_shared_experts = arguments.integer("num_shared_experts", num_shared_experts, 0, MAX_EXPERTS)
        self.hash_table = hash_table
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
        columns = self.num_experts + self.num_shared_experts
        if not (isinstance(logits, Tensor) and logits.ndim and logits.shape[-1] == columns):
            shape = list(arguments.tensor("logits", logits).shape)
            raise ValueError(f"logits must have shape [..., {columns}], got {shape}")
        extras, table, shared = None, self.hash_table, self.num_shared_experts
        if self.num_groups > 1 or self.softcap or shared or not (num_valid is table is token_ids is None):
            groups, best = self.num_groups, self.topk_groups
            extras = call.extras(NAMES, "route", groups, best, num_valid, table, token_ids, self.softcap)
        k, score, bias, renormalize, scale = self.k, self.score, self.bias, self.renormalize, self.scale
        return route_with(logits, k, score, bias, renormalize, scale, is_padding, self.index_dtype, out, shared, extras)

    def __repr__(self) -> str:
        options = [
            f"{name}=<{value.dtype} on {value.device}>" if isinstance(value, Tensor) else f"{name}={value!r}"
            for name, value in vars(self).items()
            if name not in ("num_experts", "k")
        ]
        return f"Router({self.num_experts}, {self.k}, {', '.join(options)})"
