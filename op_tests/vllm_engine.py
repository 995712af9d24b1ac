"""Runs a tiny random MoE in a whole vLLM engine, and prints each request's tokens and logprobs as JSON.

vLLM's wheel has no CPU kernels. So `Worker` gives its CPU platform the GPU's attention and experts, whose Triton
kernels are interpreted. Align and sum have no kernel at all here, unless the plugin brings one.
"""

import json
import sys

import torch
from torch.nn.functional import silu
from vllm.v1.worker.cpu_worker import CPUWorker

PROMPTS = [[5, 17, 3, 99, 41], [8, 1, 64], [100, 2, 7, 7], [8, 1, 64]]
REQUESTS = [{"temperature": 0}, {"top_k": 3}, {"temperature": 0.7, "top_p": 0.5}, {"top_k": 20, "seed": 7}]


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
        from vllm.platforms.cpu import CpuPlatform
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        torch.ops._C.silu_and_mul = lambda out, x: out.copy_(silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])
        CpuPlatform.get_attn_backend_cls = lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path()
        TritonExperts._supports_current_device = staticmethod(lambda: True)
        MoERunner._select_forward = lambda self: torch.ops.vllm.moe_forward
        super().__init__(*args, **kwargs)


def main(folder, options):
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder,
        dtype="float32",
        skip_tokenizer_init=True,
        kernel_config={"enable_jit_warmup": False},  # it cannot take interpreted kernels
        max_model_len=32,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        kv_cache_memory_bytes=2**20,
        enable_prefix_caching=False,
        moe_backend="triton",
        compilation_config={"custom_ops": ["none"]},
        worker_cls="vllm_engine.Worker",
        **options,
    )

    def generate(*chosen):
        prompts = [{"prompt_token_ids": PROMPTS[i]} for i in chosen]
        requests = [SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True, **REQUESTS[i]) for i in chosen]
        outputs = [each.outputs[0] for each in engine.generate(prompts, requests, use_tqdm=False)]
        return [
            {"prompt": PROMPTS[i], "request": REQUESTS[i], "tokens": each.token_ids, "logprob": each.cumulative_logprob}
            for i, each in zip(chosen, outputs, strict=True)
        ]

    print("RESULTS", json.dumps([generate(0, 1, 2), generate(3), generate(1, 3, 0)]))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
