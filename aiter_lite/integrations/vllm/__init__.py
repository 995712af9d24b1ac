"""The vLLM plugin. vLLM calls `register` in each of its processes, and AITER_LITE_VLLM=1 switches it on."""

import functools
from typing import Any

import aiter_lite
from aiter_lite.compat import vllm as compat
from aiter_lite.core import settings
from aiter_lite.integrations.engine import report
from aiter_lite.integrations.engine.hooks import DeclinedError, Hook
from aiter_lite.integrations.vllm import indexer, moe, patching, routers, sampler

__all__ = ["register"]

SWITCH = "AITER_LITE_VLLM"

_OPS, _MOE, _GPU = "vllm._custom_ops", "vllm.model_executor.layers.fused_moe", "vllm.v1.worker.gpu"
_ROUTERS = f"{_MOE}.router"


def _started(self: Any) -> None:
    try:
        sampler.load(self.model_runner)
    except DeclinedError as reason:
        report.declined("sampler", str(reason))
    finally:
        report.announce()


# What models and MoE backends also call for themselves, perhaps in a compiled graph.
_OPERATORS = [
    Hook("routing", _OPS, "topk_softmax", compat.topk_softmax),
    Hook("routing", _OPS, "topk_sigmoid", compat.topk_sigmoid),
    Hook("routing", _OPS, "topk_hash_softplus_sqrt", compat.topk_hash_softplus_sqrt),
    Hook("routing", _OPS, "grouped_topk", compat.grouped_topk),
    Hook("routing", f"{_ROUTERS}.grouped_topk_router", "grouped_topk", routers.grouped_topk),
    Hook("routing", f"{_ROUTERS}.dsv4_topk", "dsv4_topk", routers.dsv4_topk),
    Hook("routing", f"{_ROUTERS}.cpu_router", "_softmax_topk", routers.cpu_softmax_topk),
    Hook("routing", f"{_ROUTERS}.cpu_router", "_grouped_topk", routers.cpu_grouped_topk),
    # vLLM recognises Llama 4's routing by comparing with this attribute, so the attribute itself must change.
    Hook("routing", "vllm.model_executor.models.llama4", "Llama4MoE.custom_routing_function", compat.llama4_routing),
    Hook("align", _OPS, "moe_align_block_size", compat.moe_align_block_size),
    Hook("sum", _OPS, "moe_sum", compat.moe_sum),
    Hook("indexer", _OPS, "top_k_per_row_prefill", compat.top_k_per_row_prefill),
    Hook("indexer", _OPS, "top_k_per_row_decode", compat.top_k_per_row_decode),
]
HOOKS = [
    *(hook._replace(traceable=True) for hook in _OPERATORS),
    Hook("gate", f"{_MOE}.runner.moe_runner", "MoERunner._forward_impl", moe.take_gate, observes=True),
    Hook("routing", f"{_ROUTERS}.base_router", "BaseRouter._select_experts", moe.select_experts),
    Hook("align", f"{_MOE}.moe_align_block_size", "moe_align_block_size", moe.align),
    Hook("align", f"{_MOE}.fused_moe", "_prepare_expert_assignment", moe.skip_align),
    Hook("sampler", f"{_GPU}.sample.sampler", "Sampler.sample", sampler.sample),
    Hook("sampler", "vllm.v1.worker.cpu.sampler", "CPUSampler.sample", sampler.sample),
    Hook("logprobs", f"{_GPU}.sample.logprob", "compute_topk_scores", sampler.logprobs),
    Hook("logprobs", "vllm.v1.worker.cpu.logprob", "compute_topk_scores", sampler.logprobs),
    Hook("verification", f"{_GPU}.spec_decode.rejection_sampler", "RejectionSampler._verify", sampler.verify),
    Hook("indexer", "vllm.model_executor.layers.indexer_topk", "SparseIndexerTopk.forward", indexer.decode),
    # For the batches that vLLM's own sampler draws.
    Hook(None, "vllm.v1.sample.ops.topk_topp_sampler", "apply_top_k_top_p", compat.apply_top_k_top_p),
    Hook(None, "vllm.v1.worker.gpu_worker", "Worker.compile_or_warm_up_model", _started, observes=True, after=True),
    Hook(None, "vllm.v1.worker.cpu_worker", "CPUWorker.compile_or_warm_up_model", _started, observes=True, after=True),
]


def register() -> None:
    """If AITER_LITE_VLLM is on, has each of vLLM's steps replaced once vLLM itself imports it.

    It imports none of those modules and starts no device. Calling it again changes nothing.
    """
    if settings.is_on(SWITCH):
        _install()


@functools.cache
def _install() -> None:
    from vllm import envs

    # vLLM hashes the values in this table into the key of its compile cache.
    variables = getattr(envs, "environment_variables", None)
    if isinstance(variables, dict):
        variables[SWITCH] = lambda: aiter_lite.__version__
    else:
        report.logger.warning("aiter_lite cannot key vLLM's compile cache. Set VLLM_DISABLE_COMPILE_CACHE=1.")
    for hook in HOOKS:
        patching.install(hook)
