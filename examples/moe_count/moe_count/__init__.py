"""An operator from outside aiter_lite: it counts the ids of each expert."""

from pathlib import Path
from typing import Annotated, ClassVar

import torch
from torch import Tensor

from aiter_lite import extend
from aiter_lite.extend import CPU, Tensors, arguments, cupy_arrays

MAX_EXPERTS = 4096  # whose counters fit in shared memory


class CountKey(extend.Key):
    num_experts: Annotated[int, extend.Option("routed experts", most=MAX_EXPERTS)]


class CountArgs(extend.Args):
    ids: extend.Contiguous
    counts: extend.Out

    def check(self, key: CountKey) -> None:
        super().check(key)
        self.check_dtype("ids", *arguments.INDEX_DTYPES)
        self.require(self.ids.numel() < 2**32, "ids", "have fewer than 2^32 elements")
        self.check_dtype("counts", torch.int64)
        fits = self.counts.shape == (key.num_experts,) and self.counts.is_contiguous()
        self.require(fits, "counts", f"be contiguous, with shape [{key.num_experts}]")
        self.check_apart("counts")


def moe_count(topk_ids: Tensor, num_experts: int, out: Tensor | None = None) -> Tensor:
    """How often each expert is among the ids, in int64. Ids below 0, or from `num_experts` on, are skipped."""
    if cupy_arrays.is_array(topk_ids):
        return cupy_arrays.call(moe_count, topk_ids, locals())
    device = arguments.tensor("topk_ids", topk_ids).device
    num_experts = arguments.integer("num_experts", num_experts, 1, MAX_EXPERTS)
    out = torch.empty(num_experts, dtype=torch.int64, device=device) if out is None else arguments.tensor("out", out)
    MOE_COUNT.run({"ids": "topk_ids", "counts": "out"}, (num_experts,), topk_ids, out)
    return out


def portable(key: CountKey, args: CountArgs) -> None:
    ids = extend.in_range(args.ids, key.num_experts).flatten() + 1  # the skipped ones go to a first counter
    extend.write((args.counts, ids.new_zeros(key.num_experts + 1).scatter_add_(0, ids, torch.ones_like(ids))[1:]))


class CountCase(extend.Case):
    key: CountKey

    GRID: ClassVar[extend.Grid] = {"num_experts": [256]}

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        spare = 3 if self.hard else 0
        return {"ids": extend.randint(-spare, self.key.num_experts + spare, self.tokens, 8, device=device, seed=seed)}

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return [extend.poisoned(self.key.num_experts, dtype=torch.int64, device=device)]

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> extend.Call:
        return lambda ids: moe_count(ids, self.key.num_experts, outputs[0])

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        ids, experts = inputs["ids"], self.key.num_experts
        extend.require_equal("counts", outputs[0], ids[(ids >= 0) & (ids < experts)].bincount(minlength=experts))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, extend.Call]:
        ones = torch.ones_like(inputs["ids"]).flatten()
        return {"torch": lambda ids: outputs[0].zero_().scatter_add_(0, ids.flatten(), ones)}

    @classmethod
    def keys(cls, op: str, target: extend.Target) -> list[CountKey]:
        return [CountKey(256), CountKey(MAX_EXPERTS)]


MOE_COUNT = extend.Operator(
    name="moe_count",
    family="count",
    root=Path(__file__).parent,
    key=CountKey,
    args=CountArgs,
    portable=portable,
    cases=CountCase,
    tunables=extend.Tunables([16, 1024], lambda *_: [extend.Choice("count", threads=n) for n in (256, 1024)]),
    for_model=lambda model: [CountKey(model.num_experts)] if 0 < model.num_experts <= MAX_EXPERTS else [],
)
