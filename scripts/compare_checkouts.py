"""Times the calls and builds of this checkout beside another's, on the GPU: `compare_checkouts.py OTHER_CHECKOUT`.

Both run in one process and take turns, since two runs of one checkout differ by more than most changes do.
"""

import functools
import importlib
import io
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType

import torch

import aiter_lite
from aiter_lite.harness import timing

GPU, ROUNDS, TOKENS = torch.device("cuda"), 15, (1, 64, 1024, 16384)
ROUTERS = [  # experts, k, dtype, score, whether it has a bias, groups
    (8, 2, torch.bfloat16, "softmax", False, 1),
    (128, 8, torch.bfloat16, "softmax", False, 1),
    (256, 8, torch.float32, "softmax", False, 1),
    (128, 1, torch.bfloat16, "sigmoid", False, 1),
    (128, 8, torch.bfloat16, "softmax", True, 1),
    (256, 8, torch.float32, "sigmoid", True, 8),
    (384, 6, torch.float32, "sqrtsoftplus", True, 1),
]
ROUTER = "--dtype bf16 --num-experts 256 --topk 8 --renormalize"
BUILDS = [
    f"--op topk_softmax {ROUTER}",
    f"--op biased_grouped_topk {ROUTER} --num-groups 8 --topk-groups 4",
    f"--op gate {ROUTER}",
    "--op moe_align --num-experts 256",
    "--op moe_sum --dtype bf16",
    "--op sample --dtype fp32",
]


def imported_copy(checkout: Path, folder: Path) -> ModuleType:
    """Under another name, since torch takes each library of ops only once."""
    for part in ("aiter_lite", "kernels", "templates", "configs"):
        for path in (checkout / part).rglob("*"):
            if path.suffix in (".py", ".h", ".j2", ".toml", ".json"):
                copy = folder / str(path.relative_to(checkout)).replace("aiter_lite", "aiter_other")
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(path.read_bytes().replace(b"aiter_lite", b"aiter_other"))
    (folder / "jit_cache").mkdir()
    sys.path.append(str(folder))
    return importlib.import_module("aiter_other")


def outputs(tokens: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.empty(tokens, k, device=GPU), torch.empty(tokens, k, dtype=torch.int32, device=GPU)


def compare_device_times(packages: list[ModuleType]) -> None:
    print(f"Device us at {TOKENS} tokens, the other's and then ours")
    for experts, k, dtype, score, biased, groups in ROUTERS:
        bias = torch.randn(experts, device=GPU) / 10 if biased else None
        options = {"score": score, "bias": bias, "num_groups": groups, "topk_groups": max(groups // 2, 1)}
        print(f"{score}{' + bias' * biased}, E={experts}, k={k}".ljust(34), end="")
        for tokens in TOKENS:
            inputs, out = [torch.randn(tokens, experts, device=GPU).to(dtype) for _ in range(8)], outputs(tokens, k)
            calls = [functools.partial(each.route, k=k, renormalize=True, out=out, **options) for each in packages]
            rounds = [[timing.device_us(call, inputs) for call in calls] for _ in range(ROUNDS)]
            other, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"{other:7.2f}{ours:6.2f}{ours / other - 1:+7.1%}", end="")
        print()


def plain_calls(package: ModuleType) -> dict[str, Callable[[], object]]:
    logits, (weights, ids) = torch.randn(1, 128, device=GPU).bfloat16(), outputs(1, 8)
    sources, out, router = torch.empty_like(ids), (weights, ids), package.Router(128, 8, renormalize=True)
    return {
        "route": lambda: package.route(logits, 8, renormalize=True),
        "route(out=)": lambda: package.route(logits, 8, renormalize=True, out=out),
        "Router(out=)": lambda: router(logits, out=out),
        "topk_softmax": lambda: package.topk_softmax(weights, ids, sources, logits, True),
        "topk_sigmoid": lambda: package.topk_sigmoid(weights, ids, logits),
        "vllm.topk_softmax": lambda: package.compat.vllm.topk_softmax(weights, ids, sources, logits, True),
        "sglang.topk_sigmoid": lambda: package.compat.sglang.topk_sigmoid(weights, ids, logits),
    }


def other_calls(package: ModuleType, tokens: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    logits, vocab = torch.randn(tokens, 256, device=GPU), torch.randn(tokens, 151936, device=GPU)
    slots, weight = (torch.randn(*shape, 2048, device=GPU).bfloat16() for shape in [(tokens, 8), (256,)])
    hidden, bias, masked, out = slots[:, 0].clone(), logits[0] / 10, torch.empty_like(vocab), outputs(tokens, 8)
    ids = logits.topk(8).indices.int()
    lists = package.moe_align(ids, 256, 64)
    return {
        "biased_grouped_topk": lambda: package.biased_grouped_topk(logits, bias, *out, 8, 4, True, 2.5),
        "gate": lambda: package.gate(hidden, weight, 8, out=out),
        "route_and_align": lambda: package.route_and_align(logits, 8, 64, out=(*out, *lists)),
        "moe_align": lambda: package.moe_align(ids, 256, 64, out=lists),
        "moe_sum": lambda: package.moe_sum(slots, hidden),
        "topk": lambda: package.topk(vocab, 20),
        "sample": lambda: package.sample(vocab, top_k=20, top_p=0.9, seed=1),
        "mask_logits": lambda: package.mask_logits(vocab, top_k=20, out=masked),
    }


def compare_other_device_times(packages: list[ModuleType]) -> None:
    for tokens in (1, 16, 120):
        theirs, own = (other_calls(package, tokens) for package in packages)
        for name in own:
            calls, any_input = (
                [lambda _, call=each[name]: call() for each in (theirs, own)],
                [torch.empty(1, device=GPU)],
            )
            rounds = [[timing.device_us(call, any_input) for call in calls] for _ in range(ROUNDS)]
            other, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"{f'{name}, {tokens} tokens':34}{other:7.2f}{ours:6.2f}{ours / other - 1:+7.1%}")


def compare_build_times(packages: list[ModuleType]) -> None:
    def seconds(package: ModuleType, flags: str) -> float:
        with (
            tempfile.TemporaryDirectory() as cache,
            redirect_stdout(io.StringIO()) as out,
            redirect_stderr(io.StringIO()),
        ):
            cli = importlib.import_module(f"{package.__name__}.cli")
            cli.main(["prebuild", "--json", "--jobs=1", f"--cache={cache}", *flags.split()])
        return json.loads(out.getvalue())["seconds"]

    print("Seconds of a cold build, the other's and then ours")
    for flags in BUILDS:
        rounds = [[seconds(package, flags) for package in packages] for _ in range(3)]
        other, ours = map(min, zip(*rounds, strict=True))
        print(f"{flags.split()[1]:34}{other:7.2f}{ours:6.2f}{ours / other - 1:+7.1%}")


def compare_host_times(packages: list[ModuleType]) -> None:
    print("Host us, the other's and then ours, and the median of their differences")
    theirs, own = (plain_calls(package) | other_calls(package, 1) for package in packages)
    for name in own:
        rounds = [timing.host_us([theirs[name], own[name]], GPU) for _ in range(ROUNDS)]
        other, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:34}{other:7.2f}{ours:6.2f}{statistics.median(b - a for a, b in rounds):+7.2f}")


def main(checkout: str) -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # or the driver would remember a build
    with tempfile.TemporaryDirectory() as folder:
        packages = [imported_copy(Path(checkout), Path(folder)), aiter_lite]
        print(torch.cuda.get_device_name())
        compare_device_times(packages)
        compare_other_device_times(packages)
        compare_host_times(packages)
        compare_build_times(packages)


if __name__ == "__main__":
    main(*sys.argv[1:])
