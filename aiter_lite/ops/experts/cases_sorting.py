"""The cases of `moe_sorting`."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.core import arguments
from aiter_lite.core.fields import Option
from aiter_lite.core.target import Target
from aiter_lite.harness.case import Case, Grid, Tensors
from aiter_lite.harness.compare import require_equal
from aiter_lite.harness.inputs import CPU, MAX_LOGITS, normal, poisoned, randint
from aiter_lite.harness.timing import Call
from aiter_lite.ops.experts import reference, rivals
from aiter_lite.ops.experts.cases import MANY_EXPERTS, MAX_ELEMENTS, AlignCase, BlockSize
from aiter_lite.ops.experts.declaration import AlignKey
from aiter_lite.ops.experts.declaration_sorting import MAX_PACKED_SLOTS, MAX_PACKED_TOKENS, SortingKey

_RESULTS = ("sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids")


class SortingCase(Case):
    key: SortingKey
    topk: Annotated[int, Option()] = 1  # so that by default its tokens count ids, as `most_rows` does
    block_size: BlockSize = 32
    model_dim: Annotated[int, Option("columns of the buffer that moe_sorting clears")] = 1
    masked: bool = False  # whether some experts are not local, and the last tokens left out

    GRID: ClassVar[Grid] = {
        "num_experts": [256],
        "topk": lambda chosen: min(8, chosen["num_experts"]),
        "block_size": [32],
        "model_dim": [7168],
        "num_tokens": [1, 64, 1024, 4096],
    }

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        experts = self.key.num_experts
        ids = AlignCase(self.op, AlignKey(experts), self.tokens, self.hard, topk=self.topk).inputs(device, seed)
        tensors = ids | {"topk_weights": normal(self.tokens, self.topk, device=device, seed=seed)}
        if self.masked:
            tensors["expert_mask"] = randint(0, 3, experts).int()
            tensors["num_local_tokens"] = torch.tensor([self.tokens * 7 // 8], dtype=torch.int32)
        return tensors

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        blocks = -(-((self.tokens - 1) * self.topk + self.key.num_experts * self.block_size) // self.block_size)
        length = blocks * self.block_size
        lists = [(length, torch.int32), (length, torch.float32), (blocks, torch.int32), (2, torch.int32)]
        cleared = poisoned(self.tokens, self.model_dim, dtype=torch.bfloat16, device=device)
        return [*(poisoned(size, dtype=dtype, device=device) for size, dtype in lists), cleared]

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        options = self.key.num_experts, self.block_size, inputs.get("expert_mask"), inputs.get("num_local_tokens")
        rest: tuple[Any, ...] = inputs["topk_weights"], *outputs, *options
        return lambda ids: aiter_lite.moe_sorting_fwd(ids, *rest)

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        expected = reference.moe_sorting(num_experts=self.key.num_experts, block_size=self.block_size, **inputs)
        for name, got, wanted in zip(_RESULTS, outputs, expected, strict=False):
            require_equal(name, got[:, None], wanted[:, None])
        require_equal("moe_buf's zeros", outputs[4], torch.zeros_like(outputs[4]))

    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        sizes = self.key.num_experts, self.block_size
        return {"torch": rivals.torch_sorting(inputs["topk_weights"], *sizes, outputs[0], outputs[4])}

    @classmethod
    def keys(cls, op: str, target: Target) -> Iterable[SortingKey]:
        return map(SortingKey, [256, MANY_EXPERTS])

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        case = cls(op, key, 667, hard=True, topk=3, block_size=16, model_dim=5)
        return [case.replace(masked=True), case, *case.resized(1)]

    def resized(self, tokens: int) -> list[Self]:
        return [self.replace(tokens=tokens, topk=1)]

    def fitted(self) -> Self:
        arguments.integer("--topk", self.topk, 1, self.key.num_experts, " (the number of experts)")
        return self

    def limits(self) -> Iterator[tuple[str, int]]:
        yield "topk", MAX_PACKED_SLOTS
        yield "block_size", MAX_LOGITS // self.key.num_experts
        yield "model_dim", MAX_ELEMENTS
        yield "tokens", min(MAX_PACKED_TOKENS, MAX_LOGITS // self.key.num_experts, MAX_ELEMENTS // self.model_dim)

    def called_with(self) -> dict[str, object]:
        return super().called_with() | ({"masked": self.masked} if self.hard else {})
