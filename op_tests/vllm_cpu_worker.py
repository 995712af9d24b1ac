"""vLLM's wheel has no CPU kernels. So this worker gives its CPU platform the GPU's attention, routers and experts,
whose Triton kernels are interpreted. Routing, align and sum have no kernel at all here, unless the plugin brings one.
"""

import os
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.nn.functional import silu
from vllm.config import CompilationMode
from vllm.v1.worker.cpu_worker import CPUWorker

MOE = "vllm.model_executor.layers.fused_moe"


class Worker(CPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        from vllm.platforms.cpu import CpuPlatform
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        torch.ops._C.silu_and_mul = lambda out, x: out.copy_(silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])
        CpuPlatform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path()
        import_module(f"{MOE}.experts.triton_moe").TritonExperts._supports_current_device = staticmethod(lambda: True)
        import_module(f"{MOE}.runner.moe_runner").MoERunner._select_forward = lambda self: torch.ops.vllm.moe_forward
        import_module(f"{MOE}.router.router_factory").current_platform = SimpleNamespace(is_cpu=lambda: False)
        if os.environ.get("WITH_VLLMS_COMPILER"):  # which the CPU platform has turned into plain torch.compile
            vllm_config.compilation_config.mode = CompilationMode.VLLM_COMPILE
            vllm_config.compilation_config.compile_sizes = []
            fixes = import_module("vllm.compilation.passes.utility.fix_functionalization")
            fixes.FixFunctionalizationPass.__call__ = lambda self, graph: None  # it looks up vLLM's own kernels
        super().__init__(vllm_config, *args, **kwargs)
