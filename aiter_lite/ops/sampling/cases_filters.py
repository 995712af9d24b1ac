"""The cases of `sample`, and of the operators that share its filters."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.core import registry
from aiter_lite.core.arguments import LARGEST_FLOAT32
from aiter_lite.core.fields import Option
from aiter_lite.harness.case import Flags, Grid, Tensors
from aiter_lite.harness.inputs import CPU, INPUT_SETS, poisoned
from aiter_lite.harness.timing import Call
from aiter_lite.ops.sampling import reference
from aiter_lite.ops.sampling.cases import HARD_VOCAB, SHORT_VOCAB, VOCAB, Logprobs, VocabCase, logprob_outputs
from aiter_lite.ops.sampling.cases_inputs import FILTERS, hard_edits, hard_filters, hard_index, usual_edits

SEED, OFFSET = 7, 2**40 + 3
EDITS = ("bitmask", "bias", "penalties")
INDEXED_EDITS = ("bitmask_rows", "flat_bias", "penalty_rows")


class FilterCase(VocabCase):
    topk: Annotated[int, Option(least=0)] = 20
    top_p: Annotated[float, Option("of the samplers; 1 for none", most=1)] = 0.9
    per_row: Annotated[bool, Option("pass their options as tensors, not numbers")] = False
    temperature: Annotated[float, Option("of the samplers; 0 for greedy")] = 1.0
    forms: tuple[str, ...] = ()  # what else a hard case passes: "slots", or as `hard_edits` names them

    PATHS: ClassVar[list[dict[str, Any]]] = []  # also tried as numbers, and so on every hard row

    @property
    def edits(self) -> bool:
        return getattr(self.key, "edits", False)

    @property
    def slots(self) -> int:
        return self.tokens + 3 * ("slots" in self.forms)

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        return super().inputs(device, seed) | self.option_tensors([self.tokens], device)

    def option_tensors(self, leading: Sequence[int], device: torch.device) -> Tensors:
        """For logits with these leading dimensions."""
        if self.hard:
            found = hard_filters(self.slots) if self.per_row else {}
            found |= {"slots": hard_index(self.tokens, self.slots)} if "slots" in self.forms else {}
            return found | hard_edits(self.forms, leading, self.vocab, self.tokens, self.slots)
        full = functools.partial(torch.full, (self.tokens,), device=device)
        # The same filters as the numbers, so that times compare.
        numbers = self.numbers().items() if self.per_row else ()
        found = {name: full(value, dtype=torch.int32 if name == "top_k" else torch.float32) for name, value in numbers}
        return found | (usual_edits(leading, self.vocab, device) if self.edits else {})

    def seed_tensors(self, device: torch.device, unsigned: bool) -> Tensors:
        slots, rows = (torch.arange(count, device=device) for count in (self.slots, self.tokens))
        seeds = (-1 if unsigned else 2**63 - 1) - slots if self.hard else SEED + slots
        return {"seed": seeds.view(torch.uint64) if unsigned else seeds, "offset": rows * (2**40 if self.hard else 1)}

    def cycled(self, device: torch.device) -> list[Tensor]:
        return [self.rows(self.tokens, device, seed) for seed in range(INPUT_SETS)]

    def numbers(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": min(self.topk, self.vocab), "top_p": self.top_p}

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        """The first has each filter in some rows, so that it takes every path in one call."""
        first = cls.hard_case(op, key, per_row=True)
        sglang = first.replace(tokens=28, path={"order": "sglang"}, forms=("slots",))
        vllm = first.replace(vocab=SHORT_VOCAB, path={"order": "vllm"}, forms=("slots",))
        if not first.edits:
            by_number = [cls.hard_case(op, key, path=path) for path in cls.PATHS]
            return [first, *by_number, sglang, vllm, *first.in_other_shapes()]
        return [
            first.replace(forms=EDITS),
            sglang.replace(vocab=HARD_VOCAB + 1, layout="unaligned", forms=("slots", *INDEXED_EDITS)),
            vllm.replace(layout="strided", forms=("slots", *EDITS)),
            *(first.replace(vocab=SHORT_VOCAB, forms=(form,)) for form in EDITS),
            first.replace(tokens=5, vocab=VOCAB, forms=EDITS),
        ]

    @classmethod
    def own_grid(cls, op: str) -> Grid:
        edits: Grid = {"edits": [False]} if "edits" in registry.takes(op) else {}
        return edits | {"temperature": [1.0], "top_p": [0.9], "per_row": [False]}

    def fitted(self) -> Self:
        self.fit("topk", 0)
        if not 0 <= self.temperature <= LARGEST_FLOAT32:
            raise ValueError(f"--temperature must be at least 0, and finite in float32, got {self.temperature}")
        return self if self.temperature else self.replace(topk=0, top_p=1.0)

    def usual_values(self) -> dict[str, object]:
        return {"topk": self.topk, "top_p": self.top_p, "per_row": self.per_row}

    def called_with(self) -> dict[str, object]:
        return super().called_with() | ({"with": "+".join(self.forms)} if self.forms else {})


class MaskCase(FilterCase):
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("mask_logits", {"batch": [1], "topk": [20]})]
    PATHS = FILTERS

    def numbers(self) -> dict[str, Any]:
        return {"top_k": self.topk, "top_p": self.top_p}

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return [
            poisoned(self.tokens, self.vocab, dtype=self.key.dtype, gap=3 * (self.layout != "packed"), device=device)
        ]

    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        reference.check_mask(inputs["logits"], *outputs, **self.keywords(inputs))

    @classmethod
    def own_grid(cls, op: str) -> Grid:
        return super().own_grid(op) | {"temperature": 1.0}


class ProbsCase(FilterCase):
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [("sampling_probs", {"batch": [1], "topk": [20]})]
    PATHS: ClassVar[list[dict[str, Any]]] = [{}]

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        return [
            poisoned(self.tokens, self.vocab, dtype=torch.float32, gap=3 * (self.layout != "packed"), device=device)
        ]

    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        reference.check_probs(inputs["logits"], *outputs, **self.keywords(inputs))


class SampleCase(FilterCase):
    """Also of `top_k_sampling`."""

    uint64_seeds: Annotated[bool, Option("seed each row of sample from a uint64 tensor")] = False
    logprobs: Logprobs = 0

    SHOWCASE: ClassVar[dict[str, Flags]] = {"sample": {"batch": [1, 120], "topk": [20]}}
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = [
        ("sample", {"batch": [batch], "topk": [k], "edits": [edits]})
        for batch, k, edits in [(1, 20, False), (64, 20, False), (1, 0, False), (1, 20, True)]
    ]
    PATHS: ClassVar[list[dict[str, Any]]] = [*FILTERS, {"temperature": 0.7, "raw_logprobs": True}, {"temperature": 0.0}]

    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        unsigned = self.uint64_seeds or "slots" in self.forms
        return super().inputs(device, seed) | (self.seed_tensors(device, unsigned) if self.per_row or unsigned else {})

    def keywords(self, inputs: Tensors) -> dict[str, Any]:
        given = super().keywords(inputs)
        return {"seed": SEED, "offset": OFFSET} | given if self.op == "sample" else {"top_k": given["top_k"]}

    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        dtypes = torch.int32 if self.layout == "strided" else torch.int64, torch.float32
        drawn = [poisoned(self.tokens, dtype=dtype, device=device) for dtype in dtypes]
        return drawn + (logprob_outputs(self.tokens, self.logprobs, device) if self.logprobs else [])

    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        if self.op == "top_k_sampling":
            return functools.partial(aiter_lite.top_k_sampling, **self.keywords(inputs))
        draw, out = super().bind(inputs, outputs[:2]), outputs[2:]
        if not self.logprobs:
            return draw
        options: dict[str, Any] = {"tokens": outputs[0], "n": self.logprobs, "out": tuple(out)}
        return lambda logits: (draw(logits), aiter_lite.token_logprobs(logits, **options))

    def run(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        if self.op == "sample":
            return super().run(inputs, outputs)
        logits = inputs["logits"]
        generator = torch.Generator(logits.device).manual_seed(SEED)
        outputs[1][:, None], outputs[0][:, None] = aiter_lite.top_k_sampling(
            logits, **self.keywords(inputs), generator=generator
        )

    def check(self, inputs: Tensors, outputs: list[Tensor], first: int) -> None:
        logits, given, (tokens, values, *best) = inputs["logits"], self.keywords(inputs), outputs
        if first and isinstance(given.get("seed"), int):  # the random numbers depend on the place in the whole batch
            uniforms = reference.uniforms(SEED, OFFSET, first + len(logits))[first:].to(logits.device)
            filters = {name: given[name] for name in given.keys() & {"temperature", "top_k", "top_p", "min_p"}}
            raw = given.pop("raw_logprobs", False)
            distribution = reference.Distribution(reference.edited(logits, **given), **filters)
            distribution.check_sample(tokens, values, uniforms=uniforms, raw_logprobs=raw, untouched=logits)
        else:
            reference.check_sample(logits, tokens, values if self.op == "sample" else values.double().log(), **given)
        if best:
            reference.check_token_logprobs(logits, tokens, *best)

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        if op == "top_k_sampling":
            return [cls.hard_case(op, key, path={"top_k": 50}).replace(vocab=SHORT_VOCAB)]
        first, *_ = cases = super().hard_cases(op, key)
        return cases + [first.replace(tokens=10, path={"raw_logprobs": True})] * first.edits

    def resized(self, tokens: int) -> list[Self]:
        return super().resized(tokens) if self.op == "sample" else []

    @classmethod
    def own_grid(cls, op: str) -> Grid:
        return super().own_grid(op) | {"uint64_seeds": [False], "logprobs": [0]} if op == "sample" else {"top_p": 1.0}

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        others: list[Grid] = [{"per_row": [True]}, {"topk": [0]}] if op == "sample" and "topk" not in flags else []
        grids = super().grids(op, flags)
        return [grid | other for other in [{}, *others] for grid in grids]

    def fitted(self) -> Self:
        self.fit("topk", int(self.op == "top_k_sampling"))
        self.fit("logprobs", 0)
        return super().fitted()

    @property
    def can_be_captured(self) -> bool:
        return self.op == "sample"  # top_k_sampling has its kernel, and a generator that a graph cannot hold
