"""Measures greedy decoding with transformers' routers and patched, on random weights in the shape of Qwen3-30B-A3B.

First through `generate`, where the host's time counts, and then on a GPU as replays of a CUDA graph, where only the
device's does. The real model has 48 layers, so its output layer takes a smaller share of the time than here.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig, StaticCache

from aiter_lite.integrations.transformers import patch, unpatch

SWITCHES = {"unpatched": unpatch, "patched": patch}
SIZES = {
    "layers": 4,
    "hidden": 2048,
    "experts": 128,
    "top-k": 8,
    "moe-intermediate": 768,
    "heads": 32,
    "kv-heads": 4,
    "head-dim": 128,
    "vocab": 151936,
    "batch": 1,
    "tokens": 32,
    "repeats": 9,
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help=f"default: {default}")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args(argv)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def build(options: argparse.Namespace) -> PreTrainedModel:
    config = Qwen3MoeConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.hidden,
        num_experts=options.experts,
        num_experts_per_tok=options.top_k,
        norm_topk_prob=True,
        moe_intermediate_size=options.moe_intermediate,
        num_attention_heads=options.heads,
        num_key_value_heads=options.kv_heads,
        head_dim=options.head_dim,
        vocab_size=options.vocab,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with options.device:
        # batched_mm is what `generate` itself decodes with on a GPU, and it never waits for the device.
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="batched_mm"
        ).eval()


class StaticDecoder:
    """A step reads and writes only tensors that stay in place, the cache's length included, so it can be replayed."""

    def __init__(self, model: PreTrainedModel, prompt: Tensor, tokens: int) -> None:
        self.model, self.prompt, self.tokens = model, prompt, tokens
        self.cache = StaticCache(config=model.config, max_cache_len=tokens)
        self.latest = prompt.clone()

    @torch.no_grad()
    def step(self) -> None:
        self.latest.copy_(self.model(self.latest, past_key_values=self.cache, use_cache=True).logits.argmax(-1))

    def decode(self, step: Callable[[], None]) -> Tensor:
        """Returns the last token of each sequence."""
        self.cache.reset()
        self.latest.copy_(self.prompt)
        for _ in range(self.tokens):
            step()
        return self.latest.clone()

    def capture(self) -> torch.cuda.CUDAGraph:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.decode(self.step)  # allocates the cache and cuBLAS's workspace, which the graph must not do
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            self.step()
        return graph


def measure(title: str, model: PreTrainedModel, decode: Callable[[str], Tensor], options: argparse.Namespace) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in SWITCHES}
    for repeat in range(1 + options.repeats):
        for name in sorted(SWITCHES, reverse=bool(repeat % 2)):  # neither always goes first
            SWITCHES[name](model)
            start = time.perf_counter()
            decode(name).cpu()  # waits for the device
            if repeat:  # the first only warms up
                speeds[name].append(options.batch * options.tokens / (time.perf_counter() - start))
    medians = {name: statistics.median(runs) for name, runs in speeds.items()}
    print(f"{title}, median of {options.repeats}:")
    for name, runs in speeds.items():
        print(f"  {name:9} {medians[name]:9.1f} tokens/s ({min(runs):.1f} to {max(runs):.1f})")
    saved = (1 / medians["unpatched"] - 1 / medians["patched"]) * options.batch / options.layers * 1e6
    print(f"  {medians['patched'] / medians['unpatched']:.3f} times as fast; {saved:.1f} us saved a layer", flush=True)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    on_gpu = options.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(options.device.index or 0)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which takes many seconds
    model = build(options)
    prompt = torch.randint(options.vocab, (options.batch, 1), device=options.device)  # so every step is a decode
    print(
        f"{torch.cuda.get_device_name() if on_gpu else options.device}, torch {torch.__version__}, transformers "
        f"{transformers.__version__}: {patch(model)} routers, batch {options.batch}, {options.tokens} tokens"
    )

    def generate(_: str) -> Tensor:
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=options.tokens, do_sample=False)

    measure("Eager", model, generate, options)
    if not on_gpu:
        print("CUDA graph: needs a GPU")
        return
    decoder, graphs = StaticDecoder(model, prompt, options.tokens), {}
    for name, switch in SWITCHES.items():
        switch(model)
        graphs[name] = decoder.capture()
    measure("CUDA graph", model, lambda name: decoder.decode(graphs[name].replay), options)


if __name__ == "__main__":
    main()
