"""The samplers of vLLM 0.36, SGLang 1.0.1 and FlashInfer 0.7.8. An engine's bare name is what it runs by default."""

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from aiter_lite.harness.case import Makers
from aiter_lite.ops.sampling.rivals import Request, race

SEED = {"seed": 1, "offset": 0}  # one for the batch, as engines call FlashInfer
GRAMMAR_BLOCK = 8192  # the logits that one program of vLLM's masks

Calls = dict[str, Callable[[Tensor], Any]]


class _Module:
    """Imported alone, and by the first call that needs it, so that only that peer fails if it is absent."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # as tools ask that inspect this module
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


flashinfer, cake, radix = (_Module(f"flashinfer.{name}") for name in ("sampling", "cake_sampling", "topk"))
softmax_jit, argmax_jit = (_Module(f"sglang.kernels.ops.sampling.{name}") for name in ("softmax_jit", "argmax_jit"))
gumbel, greedy, penalties, logprob = (
    _Module(f"vllm.v1.worker.gpu.sample.{name}") for name in ("gumbel", "greedy_argmax", "penalties", "logprob")
)
grammar = _Module("vllm.v1.worker.gpu.structured_outputs")
rejection = _Module("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils")
triton_filters = _Module("vllm.v1.sample.ops.topk_topp_triton")


def makers(op: str, request: Request) -> Makers:
    calls: Calls = getattr(_Peers(request), op)()
    return {name: functools.partial(calls.__getitem__, name) for name in calls}


class _Peers:
    """A method for each operator gives its peers. The engines take options only as tensors."""

    def __init__(self, request: Request) -> None:
        self.request, self.inputs, logits = request, request.inputs, request.inputs["logits"]
        self.vocab, self.edits = logits.shape[-1], "bitmask" in self.inputs
        self.filters = request.topk > 0 or request.top_p < 1
        rows, each = logits.numel() // self.vocab, logits[0].numel() // self.vocab
        self.numbers = torch.arange(rows + 1, dtype=torch.int32, device=logits.device)
        self.owners, self.steps = self.numbers[:-1] // each, self.numbers[:-1] % each
        self.starts, self.requests = self.numbers[::each].contiguous(), self.numbers[: len(logits)]
        self.seeds, self.positions = self.requests.long() + 7, self.numbers[:-1].long() + 100
        self.t, self.p = (
            logits.new_full((rows,), value, dtype=torch.float32) for value in (request.temperature, request.top_p)
        )
        self.k = self.numbers.new_full((rows,), request.topk or self.vocab)
        drafts = self.inputs.get("draft_tokens", self.numbers.new_empty(rows, 0))
        self.drafts, self.followed = drafts.int(), torch.constant_pad_nd(drafts, (1, 0)).int().flatten()

    def topk(self) -> Calls:
        return {"flashinfer": lambda x: radix.top_k(x, self.request.topk, sorted=True, deterministic=True)}

    def token_logprobs(self) -> Calls:
        return {"vllm": lambda x: logprob.compute_topk_scores(x, self.request.logprobs, self.inputs["tokens"])}

    def mask_logits(self) -> Calls:
        def by_flashinfer(x: Tensor) -> object:
            if self.request.top_p < 1 or not self.request.topk:
                raise NotImplementedError("it masks logits by top-k alone")
            return flashinfer.top_k_mask_logits(x, self.inputs.get("top_k", self.request.topk))

        return {"vllm": lambda x: self._masked(x.to(torch.float32, copy=True)), "flashinfer": by_flashinfer}

    def sampling_probs(self) -> Calls:
        return {"flashinfer": self._probs}

    def sample(self) -> Calls:
        calls = self._vllm_samplers()
        if n := self.request.logprobs:
            return {name: functools.partial(_with_logprobs, draw, n) for name, draw in calls.items()}
        return calls if self.edits else calls | self._other_samplers()

    top_k_sampling = sample

    def verify(self) -> Calls:
        q, request, n = self.inputs.get("draft_probs"), self.request, self.drafts.shape[1]
        cache, counters = None, [torch.zeros_like(self.requests) for _ in range(2)]
        if q is not None:  # vLLM keeps the drafter's logits, before the temperature
            values = q.clamp(min=1e-37).log_().mul_(request.temperature or 1).to(self.inputs["logits"].dtype)
            cache = SimpleNamespace(values=values, row_mapping=None)
        batch = self.followed, self.starts, self.positions, self.requests, self.owners, self.steps
        options = self.t[: len(self.requests)], self.seeds, n

        def by_vllm(x: Tensor) -> object:
            target = self._masked(self._processed(x.flatten(0, 1)))
            return rejection.rejection_sample(
                target, cache, *batch, *options, skip_masked_vocab_blocks=request.topk > 0
            )

        def by_flashinfer(x: Tensor) -> object:
            if q is None:
                raise NotImplementedError("it verifies only with the drafts' distribution")
            p = self._probs(x.flatten(0, 1)).view(x.shape)
            return flashinfer.chain_speculative_sampling(q, self.drafts, p, *counters, **SEED)

        return {"vllm": by_vllm, "flashinfer": by_flashinfer}

    def _vllm_samplers(self) -> Calls:
        def drawn(x: Tensor, scales: bool = False) -> object:
            return gumbel.gumbel_sample(x, self.owners, self.t, self.seeds, self.positions, scales, False)

        def by_flashinfer(x: Tensor) -> object:
            x = self._processed(x)
            if self.request.topk:
                return flashinfer.top_k_top_p_sampling_from_logits(x, self.k, self.p, **SEED)
            return flashinfer.top_p_sampling_from_probs(x.softmax(-1), self.p, **SEED)

        if self.filters:  # it turns to Triton for a seeded request
            return {"vllm": by_flashinfer, "vllm_triton": lambda x: drawn(self._masked(self._processed(x)))}
        if self.edits:
            return {"vllm": lambda x: drawn(self._processed(x))}
        if self.request.temperature == 0:
            return {"vllm": drawn, "vllm_argmax": lambda x: greedy.greedy_argmax(x)}
        return {"vllm": lambda x: drawn(self._processed(x)), "vllm_gumbel": lambda x: drawn(x, scales=True)}

    def _other_samplers(self) -> Calls:
        request = self.request
        if request.temperature == 0:
            return {"sglang": lambda x: argmax_jit.argmax(x, index_dtype=torch.int64)}
        numbers = {"temperature": request.temperature, "top_k": request.topk, "top_p": request.top_p}
        t, k, p = (self.inputs.get(name, number) for name, number in numbers.items())
        divisor = t[:, None] if isinstance(t, Tensor) else None if t == 1 else t

        def scaled(x: Tensor) -> Tensor:
            return x if divisor is None else x / divisor

        def from_probs(probs: Tensor) -> object:
            if request.topk:
                return cake.top_k_top_p_sampling_from_probs(
                    probs, self.k, self.p, top_k_max=request.topk, philox_seed=1, philox_offset=0
                )
            if self.filters:
                return flashinfer.top_p_sampling_from_probs(probs, p, **SEED)
            return flashinfer.sampling_from_probs(probs, **SEED)

        def by_sglang(x: Tensor) -> object:
            importlib.import_module("sglang.kernels.ops.sampling")  # it needs none of its own kernels for this
            probs = (x.float() / self.t[:, None]).softmax(-1)
            if not self.filters:
                return race(probs)
            return flashinfer.top_k_top_p_sampling_from_probs(probs, self.k, self.p, filter_apply_order="joint", **SEED)

        suffix = "_cake" * (request.topk > 0)
        calls: Calls = {"sglang": by_sglang}
        if request.topk:
            calls["flashinfer"] = lambda x: flashinfer.top_k_top_p_sampling_from_logits(
                scaled(x), k, p, top_k_max=request.topk, **SEED
            )
        calls[f"flashinfer{suffix}"] = lambda x: from_probs(flashinfer.softmax(x, t))
        if not self.filters:
            calls["flashinfer_logits"] = lambda x: flashinfer.sampling_from_logits(scaled(x), **SEED)
        return calls | {f"sglang+flashinfer{suffix}": lambda x: from_probs(softmax_jit.softmax(x, self.t))}

    def _processed(self, x: Tensor) -> Tensor:
        """vLLM's float32 copy, edited and scaled. It applies the grammar to the logits themselves."""
        if self.edits:
            masks, grid = self.inputs["bitmask"].flatten(0, -2), (len(x), -(-self.vocab // GRAMMAR_BLOCK))
            grammar._apply_grammar_bitmask_kernel[grid](
                x, x.stride(0), self.numbers[:-1], self.numbers, masks, masks.stride(0), self.vocab, MASK_STRIDE=1
            )
        copy = x.to(torch.float32, copy=True)
        if self.edits:
            names = "repetition", "frequency", "presence", "prompt_mask", "counts"
            state = (self.inputs[f"penalties.{name}"] for name in names)
            penalties.apply_penalties(copy, self.owners, self.followed, self.steps, *state)
        gumbel.apply_temperature(copy, self.owners, self.t)
        return copy

    def _masked(self, x: Tensor) -> Any:
        k, p = self.k if self.request.topk else None, self.p if self.request.top_p < 1 else None
        return triton_filters.apply_top_k_top_p_triton(x, k, p)

    def _probs(self, x: Tensor) -> Any:
        if self.edits or self.request.temperature == 0:
            raise NotImplementedError("its softmax takes no edits, and no temperature of 0")
        probs = flashinfer.softmax(x, self.t)
        probs = flashinfer.top_k_renorm_probs(probs, self.k) if self.request.topk else probs
        return flashinfer.top_p_renorm_probs(probs, self.p) if self.request.top_p < 1 else probs


def _with_logprobs(draw: Callable[[Tensor], Any], n: int, x: Tensor) -> object:
    return logprob.compute_topk_scores(x, n, draw(x).long())
