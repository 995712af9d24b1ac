"""The vocabulary operators' cases in `aiter-lite check`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite import capability, reference_random
from aiter_lite.bench.hard_inputs import hard_rows
from aiter_lite.bench.trial import Layout, Tensors, around_thresholds, laid_out, poisoned
from aiter_lite.dispatch import DTYPES, Sampling, dtype_name
from aiter_lite.ops import module_sample
from aiter_lite.reference_sampling import Distribution, check_topk
from aiter_lite.target import Target

BATCH = 48  # all of hard_rows
VOCAB = 33000  # enough for the largest cluster, and for more chunks than a shortlist holds
SHORT_VOCAB, LONG_VOCAB = 1001, 151936
SEED, OFFSET = 7, 2**40 + 3

# What takes each of a GPU's paths: a few candidates, a full shortlist, more than one holds, and the histograms.
FILTERS: list[dict[str, Any]] = [
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 700},
    {"top_k": 2000, "min_p": 0.1},
    {"top_p": 0.9},
]
PATHS: dict[str, list[dict[str, Any]]] = {
    "topk": [{"k": 40}, {"k": 700, "largest": False}, {"k": 2000}],
    "sample": [*FILTERS, {"temperature": 0.7, "raw_logprobs": True}],
    "mask_logits": FILTERS,
}
_hard_rows = functools.lru_cache(4)(hard_rows)  # a dtype's cases share four sizes


@dataclass(frozen=True)
class VocabCheck:
    op: str
    dtype: torch.dtype
    options: dict[str, Any] = field(default_factory=dict)  # with none, each row has its own, from all of FILTERS
    batch: int = BATCH
    vocab: int = VOCAB
    layout: Layout = "packed"

    @property
    def module(self) -> Sampling:
        return Sampling("sample" if self.op == "top_k_sampling" else self.op, self.dtype)

    def called_with(self) -> dict[str, object]:
        return {"batch": self.batch, "vocab": self.vocab, **(self.options or {"per_row": True}), "layout": self.layout}

    def inputs(self) -> Tensors:
        hard, rows = _hard_rows(self.vocab, self.dtype), torch.arange(self.batch)
        # From the first row that is not flat, for the sake of small batches.
        inputs = {"logits": laid_out(hard[(rows + 4) % len(hard)], self.layout)}
        if self.options:
            return inputs
        for name, off in {"top_k": 0, "top_p": 1.0, "min_p": 0.0}.items():
            inputs[name] = torch.tensor([filters.get(name, off) for filters in [*FILTERS, {}]])[
                rows % (len(FILTERS) + 1)
            ]
        if self.op == "sample":
            inputs |= {"temperature": (rows + 1) % 4 * 0.5, "seed": 2**63 - 1 - rows, "offset": rows * 2**40}
        return inputs

    def outputs(self) -> list[Tensor]:
        if self.op == "topk":
            return [poisoned(self.batch, self.options["k"], dtype=dtype) for dtype in (self.dtype, torch.int64)]
        if self.op == "mask_logits":
            return [poisoned(self.batch, self.vocab, dtype=self.dtype, gap=0 if self.layout == "packed" else 3)]
        return [poisoned(self.batch, dtype=dtype) for dtype in (torch.int64, torch.float32)]

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        given = self._arguments(inputs)
        if self.op == "topk":  # through the module, since `topk` makes its own outputs
            options, negate = module_sample.Options(top_k=given["k"]), not given.get("largest", True)
            module_sample.run({}, "topk", given["logits"], outputs[0], outputs[1], options, int(negate))
        elif self.op == "mask_logits":
            aiter_lite.mask_logits(**given, out=outputs[0])
        elif self.op == "sample":
            aiter_lite.sample(**given, out=(outputs[0], outputs[1]))
        else:
            results = aiter_lite.top_k_sampling(**given, generator=torch.Generator(outputs[0].device).manual_seed(SEED))
            for output, result in zip(outputs, reversed(results), strict=True):
                output.copy_(result[:, 0])

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        given = self._arguments(inputs)
        if self.op == "topk":
            check_topk(given["logits"], *outputs, largest=given.get("largest", True))
        elif self.op == "mask_logits":
            Distribution(**given).check_mask(outputs[0])
        elif self.op == "sample":
            uniforms = reference_random.uniforms(given.pop("seed"), given.pop("offset"), self.batch)
            raw = given.pop("raw_logprobs", False)
            Distribution(**given).check_sample(*outputs, uniforms=uniforms, raw_logprobs=raw)
        else:
            Distribution(**given).check_sample(outputs[0], outputs[1].double().log())

    def _arguments(self, inputs: Tensors) -> dict[str, Any]:
        return {**({"seed": SEED, "offset": OFFSET} if self.op == "sample" else {}), **self.options, **inputs}


def cases(target: Target) -> Iterator[VocabCheck]:
    for dtype in DTYPES.values():
        batches = around_thresholds(capability.variants("module_sample", target, dtype_name(dtype)))
        for op, paths in PATHS.items():
            yield from (VocabCheck(op, dtype, options) for options in paths)
            # Per-row options take every path in one call, but `topk` has none.
            few, many = (paths[0], paths[-1]) if op == "topk" else ({}, {})
            for number, batch in enumerate(batches):
                yield VocabCheck(op, dtype, many if number % 2 else few, batch)
            yield VocabCheck(op, dtype, many, 10, VOCAB + 1, "unaligned")
            yield VocabCheck(op, dtype, few, vocab=SHORT_VOCAB, layout="strided")
            yield VocabCheck(op, dtype, few, 5, LONG_VOCAB)
        yield VocabCheck("top_k_sampling", dtype, {"top_k": 50}, vocab=SHORT_VOCAB)
