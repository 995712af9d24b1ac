"""The SGLang plugin. SGLang calls `register` in each of its processes, and AITER_LITE_SGLANG=1 switches it on."""

import functools
import pkgutil
from typing import Any

from aiter_lite.compat import sglang as compat
from aiter_lite.core import settings
from aiter_lite.integrations.engine import hooks, report
from aiter_lite.integrations.engine.hooks import Function, Hook
from aiter_lite.integrations.sglang import indexer, moe, sampler

__all__ = ["register"]

SWITCH = "AITER_LITE_SGLANG"

_MOE, _RUNNER = "sglang.srt.layers.moe", "sglang.srt.model_executor.model_runner"
_TRITON, _TOPK = f"{_MOE}.moe_runner.triton_utils", "sglang.kernels.ops.attention.dsv4.topk"


def _started(self: Any) -> None:
    """SGLang captures its graphs without its sampler."""
    try:
        sampler.load(self)
    finally:
        report.announce()


_FORWARD = Hook("sampler", "sglang.srt.layers.sampler", "Sampler.forward", sampler.forward)
HOOKS = [
    Hook("gate", _RUNNER, "ModelRunner._prepare_loaded_model", moe.take_gates, observes=True, after=True),
    Hook("routing", f"{_MOE}.topk", "select_experts", moe.select_experts),
    Hook("routing", "sglang.kernels.ops.moe.moe_fused_gate", "moe_fused_gate", compat.moe_fused_gate, traceable=True),
    Hook("align", f"{_TRITON}.moe_align_block_size", "moe_align_block_size", moe.align),
    Hook("sum", f"{_TRITON}.fused_moe", "moe_combine_topk", moe.combine),
    _FORWARD,
    Hook("sampler", "sglang.srt.sampling.sampling_pipeline", "SamplingPipeline.sample", sampler.sample_with_penalties),
    Hook(
        "verification",
        "sglang.srt.speculative.dflash_utils",
        "compute_dflash_sampling_correct_drafts_and_bonus",
        sampler.verify,
    ),
    Hook("indexer", _TOPK, "topk_transform_paged", indexer.paged),
    Hook("indexer", _TOPK, "topk_transform_paged_v2", indexer.paged),
    Hook("indexer", _TOPK, "topk_transform_ragged_v2", compat.topk_transform_ragged_v2),
    Hook("indexer", _TOPK, "topk_transform_packed_v2", compat.topk_transform_packed_v2),
    Hook(None, _RUNNER, "ModelRunner.init_cuda_graphs", _started, observes=True, after=True),
]


def register() -> None:
    """If AITER_LITE_SGLANG is on, registers hooks and a sampler with SGLang. Calling it again changes nothing."""
    if settings.is_on(SWITCH):
        _install()


@functools.cache
def _install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for hook in HOOKS:
        if not (call := hooks.bind(hook, _found(hook))):
            continue
        if hook is _FORWARD:
            sampler.register(call)
        else:
            HookRegistry.register(str(hook), call, HookType.AROUND)


def _found(hook: Hook) -> Function | None:
    try:
        function: Function = pkgutil.resolve_name(f"{hook.module}:{hook.path}")
    except AttributeError:
        return None
    except ImportError as error:
        report.warn(hook.step, f"aiter_lite leaves {hook} in place", f"it cannot be imported: {error}")
        return None
    return function
