"""`route` and `Router`."""

import torch
from torch import Tensor

from aiter_lite.ops import arguments, module_topk

_NAMES = {"logits": "logits", "weights": "out[0]", "ids": "out[1]", "bias": "bias", "padding": "is_padding"}


def route(
    logits: Tensor,
    k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    is_padding: Tensor | None = None,
    index_dtype: torch.dtype = torch.int32,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks each token's k best experts, and returns their float32 weights and their ids, both [..., k].

    Results descend by key, ties go to the lower id, and NaN counts as -inf.

    Args:
        logits: [..., E] in float32, float16 or bfloat16, with any strides.
        k: from 1 to E.
        score: "softmax" or "sigmoid". The picked scores are the weights.
        bias: [E]. With it the key is score + bias, else the logit. It never enters a weight.
        renormalize: divide a row's weights by their sum.
        scale: multiplies the weights last.
        is_padding: bool, [...]. Rows where it is set get ids -1 and weights 0.
        index_dtype: torch.int32, torch.uint32 or torch.int64. The default also takes `out` ids of the others.
        out: a (weights, ids) pair to write to and return.
    """
    # The guards only spare ordinary values the cost of the full checks.
    if type(k) is not int or k < 1 or out is None:
        k = module_topk.check_k("k", k, module_topk.count_experts("logits", logits))
    scale = arguments.finite("scale", scale)
    if index_dtype is not torch.int32:
        arguments.one_of("index_dtype", index_dtype, arguments.INDEX_DTYPES)
    if out is None:
        shape, device = (*logits.shape[:-1], k), logits.device
        weights = torch.empty(*shape, dtype=torch.float32, device=device)
        ids = torch.empty(*shape, dtype=index_dtype, device=device)
    else:
        weights, ids = out if type(out) is tuple and len(out) == 2 else arguments.pair("out", out, "(weights, ids)")
        if index_dtype is not torch.int32 and arguments.tensor("out[1]", ids).dtype != index_dtype:
            raise TypeError(f"out[1] must have dtype {index_dtype}, the index_dtype, got {ids.dtype}")
    module_topk.run(_NAMES, score, logits, weights, ids, k, renormalize, None, bias, is_padding, scale, True)
    return weights, ids


class Router:
    """`route` with one layer's options, checked once. It refers to `bias`, so it sees updates made in place."""

    def __init__(
        self,
        num_experts: int,
        k: int,
        *,
        score: str = "softmax",
        bias: Tensor | None = None,
        renormalize: bool = False,
        scale: float = 1.0,
        index_dtype: torch.dtype = torch.int32,
    ) -> None:
        self.num_experts = arguments.integer("num_experts", num_experts, 1, module_topk.MOST_EXPERTS)
        self.k = module_topk.check_k("k", k, self.num_experts)
        arguments.one_of("score", score, module_topk.SCORES)
        arguments.one_of("index_dtype", index_dtype, arguments.INDEX_DTYPES)
        if bias is not None and arguments.float_tensor("bias", bias).shape != (num_experts,):
            raise ValueError(f"bias must have shape [{num_experts}], a value for each expert, got {list(bias.shape)}")
        self.score = score
        self.bias = bias
        self.renormalize = arguments.flag("renormalize", renormalize)
        self.scale = arguments.finite("scale", scale)
        self.index_dtype = index_dtype

    def __call__(
        self, logits: Tensor, is_padding: Tensor | None = None, out: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if not (isinstance(logits, Tensor) and logits.ndim and logits.shape[-1] == self.num_experts):
            shape = list(arguments.tensor("logits", logits).shape)
            raise ValueError(f"logits must have shape [..., {self.num_experts}], got {shape}")
        return route(
            logits,
            self.k,
            score=self.score,
            bias=self.bias,
            renormalize=self.renormalize,
            scale=self.scale,
            is_padding=is_padding,
            index_dtype=self.index_dtype,
            out=out,
        )

    def __repr__(self) -> str:
        bias = None if self.bias is None else f"<{self.bias.dtype} on {self.bias.device}>"
        return (
            f"Router({self.num_experts}, {self.k}, score={self.score!r}, bias={bias}, "
            f"renormalize={self.renormalize}, scale={self.scale}, index_dtype={self.index_dtype})"
        )
