"""Times the routers of this checkout beside another's, on the GPU: `compare_checkouts.py OTHER_CHECKOUT`.

Both run in one process and take turns, since two runs of one checkout differ by more than most changes do.
"""

import functools
import importlib
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

import aiter_lite
from aiter_lite.bench import timing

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


def compare_host_times(packages: list[ModuleType]) -> None:
    print("Host us, the other's and then ours, and the median of their differences")
    theirs, own = map(plain_calls, packages)
    for name in own:
        rounds = [timing.host_us([theirs[name], own[name]], GPU) for _ in range(ROUNDS)]
        other, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:34}{other:7.2f}{ours:6.2f}{statistics.median(b - a for a, b in rounds):+7.2f}")


def main(checkout: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        packages = [imported_copy(Path(checkout), Path(folder)), aiter_lite]
        print(torch.cuda.get_device_name())
        compare_device_times(packages)
        compare_host_times(packages)


if __name__ == "__main__":
    main(*sys.argv[1:])
