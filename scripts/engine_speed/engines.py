"""Runs one engine in this process, a decode step at a time."""

import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, ClassVar

import timeline
import torch

MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
PROMPT, LEAD, STEPS, PROFILED, CONTEXT = 32, 10, 80, 10, 512
LENGTH = LEAD + STEPS + 5
TOP_P = {"temperature": 0.7, "top_p": 0.95}
PENALISED = TOP_P | {"top_k": 20, "presence_penalty": 0.5, "repetition_penalty": 1.05}

Step = Callable[[], object]


class Vllm:
    REQUESTS: ClassVar = {"top-p": TOP_P, "top-k, penalties, logprobs": PENALISED | {"logprobs": 5}}

    def __init__(self, folder: str, batches: list[int], options: dict[str, Any]) -> None:
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
        import vllm

        usual = {
            "compilation_config": {"cudagraph_capture_sizes": batches},
            "kv_cache_memory_bytes": max(batches) << 24,
            "gpu_memory_utilization": 0.1,  # with a fixed cache, only the check at start-up reads it
            "enable_prefix_caching": False,
            "max_model_len": CONTEXT,
            "max_num_seqs": max(batches),
            "max_num_batched_tokens": max(max(batches) * PROMPT, CONTEXT),
        }
        self.llm = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, **usual | options)
        (runner,) = self.llm.collective_rpc(lambda worker: worker.model_runner)
        self.model, self.sampling = runner.get_model(), (type(runner.sampler), "__call__")

    @contextlib.contextmanager
    def decoding(self, prompts: list[list[int]], request: dict[str, Any]) -> Iterator[Step]:
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        for number, prompt in enumerate(prompts):
            parameters = SamplingParams(**request, max_tokens=LENGTH, ignore_eos=True, detokenize=False)
            engine.add_request(str(number), {"prompt_token_ids": prompt}, parameters)
        yield engine.step
        while engine.has_unfinished_requests():
            engine.step()


class Sglang:
    """Its model runner without the scheduler. The host stays one step ahead of the GPU, as that would keep it."""

    REQUESTS: ClassVar = {"top-p": TOP_P, "top-k, penalties": PENALISED}

    def __init__(self, folder: str, batches: list[int], options: dict[str, Any]) -> None:
        os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
        from sglang.srt.plugins import load_plugins

        load_plugins()
        from sglang.benchmark import model_batch

        usual = {
            "cuda_graph_config": {
                "decode": {"bs": batches, "max_bs": max(batches)},
                "prefill": {"backend": "disabled"},
            },
            "context_length": CONTEXT,
            "max_running_requests": max(batches),
            "max_total_tokens": max(batches) * (PROMPT + LENGTH) + CONTEXT,
            "mem_fraction_static": 0.97,
            "random_seed": 0,
        }
        arguments = model_batch.ServerArgs(
            model_path=folder, load_format="dummy", skip_tokenizer_init=True, **usual | options
        )
        arguments.resolve_once()
        model_batch._set_envs_and_config(arguments)
        model_batch.get_tokenizer = lambda *_, **__: None  # the model has none
        self.batches = model_batch
        self.runner = model_batch._load_rank_model(arguments, model_batch.PortArgs.init_new(arguments), 0, 0, False)[0]
        self.model, self.sampling = self.runner.torch_runner.model, (type(self.runner.torch_runner), "sample")

    @contextlib.contextmanager
    def decoding(self, prompts: list[list[int]], request: dict[str, Any]) -> Iterator[Step]:
        parameters = self.batches.SamplingParams(**request, max_new_tokens=LENGTH, ignore_eos=True)
        parameters.normalize(None)
        requests = self.batches.prepare_synthetic_inputs_for_latency_test(len(prompts), PROMPT, prompts)
        for each in requests:
            each.sampling_params = parameters
        penalties = self.runner.torch_runner.sampling_params_pool.penalty_state_pool  # which the scheduler would fill
        penalties.alloc(requests)
        penalties.reset_history(requests)
        tokens, _, batch = self.runner.extend(requests)
        done = torch.cuda.current_stream().record_event()

        def step() -> None:
            nonlocal tokens, done
            tokens, before = self.runner.decode(tokens, batch)[0], done
            done = torch.cuda.current_stream().record_event()
            before.synchronize()

        yield step
        torch.cuda.synchronize()
        for each in requests:
            penalties.free(each)
        self.runner.clear()


ENGINES = {"vllm": Vllm, "sglang": Sglang}
_engine: Vllm | Sglang


def start(switch: str, name: str, folder: str, batches: list[int], options: dict[str, Any]) -> str:
    """Returns a line on what runs."""
    global _engine
    os.environ.update({f"AITER_LITE_{name.upper()}": switch, "HF_HUB_OFFLINE": "1"})
    _engine = ENGINES[name](folder, batches, options)
    _randomise(_engine.model)
    return f"{name} {version(name)}, torch {torch.__version__}, {torch.cuda.get_device_name()}."


def step_us(request: str, batch: int) -> float:
    with _decoding(request, batch, LEAD) as step:
        ends = [(step(), time.perf_counter())[1] for _ in range(STEPS + 1)]
    return 1e6 * statistics.median(end - start for start, end in itertools.pairwise(ends))


def kernel_us(request: str, batch: int) -> list[timeline.Kernel]:
    owner, name = _engine.sampling
    sample = getattr(owner, name)
    with _decoding(request, batch, LEAD + (STEPS - PROFILED) // 2) as step:
        setattr(owner, name, torch.profiler.record_function(timeline.SAMPLER)(sample))
        found = timeline.profiled(step, PROFILED)
        setattr(owner, name, sample)
    return found


@contextlib.contextmanager
def _decoding(request: str, batch: int, lead: int) -> Iterator[Step]:
    prompts = torch.randint(MODEL["vocab_size"], (batch, PROMPT), generator=torch.Generator().manual_seed(batch))
    with _engine.decoding(prompts.tolist(), _engine.REQUESTS[request]) as step:
        for _ in range(lead):
            step()
        yield step


@torch.no_grad()
def _randomise(model: torch.nn.Module) -> None:
    """The engines' dummy weights are tiny. With these, tokens spread over the experts and logits have deviation 3."""
    unit = MODEL["hidden_size"] ** -0.5
    deviations = {"embed_tokens.weight": 1, "mlp.gate.weight": unit, "lm_head.weight": 3 * unit}
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.fill_(1)
        elif deviation := next((value for end, value in deviations.items() if name.endswith(end)), None):
            weight.normal_(0, deviation)
