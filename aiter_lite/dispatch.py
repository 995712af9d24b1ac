"""From a shape to a module: the capability table's rows become a Spec, which the JIT builds."""

from typing import NamedTuple

import torch

from aiter_lite import capability, jit
from aiter_lite.target import Target


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.").lower()


class Routing(NamedTuple):
    """All that a module_topk is specialised for. Everything else is a run-time value."""

    dtype: torch.dtype
    num_experts: int
    k: int
    score: str
    renormalize: bool = False
    bias: torch.dtype | None = None
    num_shared: int = 0

    def spec(self, target: Target) -> jit.Spec:
        dtype = dtype_name(self.dtype)
        variants = capability.variants("module_topk", target, dtype, self.num_experts, self.k)
        constants = self._asdict() | {"dtype": dtype, "bias": dtype_name(self.bias), "variants": variants}
        return jit.Spec("module_topk", target, f"{self.score}-{dtype}-e{self.num_experts}-k{self.k}", constants)


class Sampling(NamedTuple):
    """All that a module_sample is specialised for. The vocabulary's size and k are run-time values."""

    operator: str  # "topk", "sample" or "mask_logits"
    dtype: torch.dtype

    def spec(self, target: Target) -> jit.Spec:
        dtype = dtype_name(self.dtype)
        variants = capability.variants("module_sample", target, dtype)
        constants = {"operator": self.operator, "dtype": dtype, "variants": variants}
        return jit.Spec("module_sample", target, f"{self.operator}-{dtype}", constants)
