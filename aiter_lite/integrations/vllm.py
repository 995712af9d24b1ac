"""The vLLM plugin. vLLM calls `register` in each of its processes, and AITER_LITE_VLLM=1 switches it on."""

import functools

import aiter_lite
from aiter_lite.compat import vllm as compat
from aiter_lite.core import settings
from aiter_lite.integrations import vllm_adapters as adapters
from aiter_lite.integrations import vllm_imports, vllm_patching

__all__ = ["register"]

_SWITCH = "AITER_LITE_VLLM"
_ROUTERS = "vllm.model_executor.layers.fused_moe.router"

# For each module of vLLM 0.35, what is replaced there. A replacement has the signature that it expects to find.
_REPLACEMENTS: dict[str, dict[str, vllm_patching.Operator]] = {
    "vllm._custom_ops": {
        "topk_softmax": compat.topk_softmax,
        "topk_sigmoid": compat.topk_sigmoid,
        "topk_hash_softplus_sqrt": compat.topk_hash_softplus_sqrt,
        "grouped_topk": compat.grouped_topk,
        "moe_align_block_size": compat.moe_align_block_size,
        "moe_sum": compat.moe_sum,
    },
    f"{_ROUTERS}.grouped_topk_router": {"grouped_topk": adapters.grouped_topk},
    f"{_ROUTERS}.dsv4_topk": {"dsv4_topk": adapters.dsv4_topk},
    f"{_ROUTERS}.cpu_router": {"_softmax_topk": adapters.cpu_softmax_topk, "_grouped_topk": adapters.cpu_grouped_topk},
    # vLLM recognises Llama 4's routing by comparing with this attribute, so the attribute itself must change.
    "vllm.model_executor.models.llama4": {"Llama4MoE.custom_routing_function": compat.llama4_routing},
    "vllm.v1.sample.ops.topk_topp_sampler": {"apply_top_k_top_p": compat.apply_top_k_top_p},
    "vllm.v1.worker.gpu.sample.sampler": {"Sampler._sample_random": adapters.sample_random},
    "vllm.v1.worker.cpu.sampler": {"CPUSampler._sample_random": adapters.sample_random},
}


def register() -> None:
    """If AITER_LITE_VLLM is on, has each of vLLM's operators replaced once vLLM itself imports it.

    It imports none of those modules and starts no device. Calling it again changes nothing.
    """
    if settings.is_on(_SWITCH):
        _install()


@functools.cache
def _install() -> None:
    from vllm import envs

    # vLLM hashes the values in this table into the key of its compile cache.
    variables = getattr(envs, "environment_variables", None)
    if isinstance(variables, dict):
        variables[_SWITCH] = lambda: aiter_lite.__version__
    else:
        vllm_patching.logger.warning("aiter_lite cannot key vLLM's compile cache. Set VLLM_DISABLE_COMPILE_CACHE=1.")

    for module, replacements in _REPLACEMENTS.items():
        if vllm_imports.exists(module):
            vllm_imports.when_imported(module, functools.partial(vllm_patching.patch, replacements))
        else:
            vllm_patching.logger.warning(
                "aiter_lite cannot replace %s: vLLM has no %s", ", ".join(replacements), module
            )
