"""Times importing aiter_lite after torch, and each kind of module's first call: `startup_time.py cpu|cuda`.

Run it twice, or on `aiter-lite prebuild --model deepseek-v3`, so that the modules are warm.
"""

import importlib
import sys
import time
from collections.abc import Callable

import torch


def show(name: str, step: Callable[[], object], wait: Callable[[], None]) -> None:
    wait()
    started = time.perf_counter()
    step()
    wait()
    print(f"{name} {1e3 * (time.perf_counter() - started):.1f} ms", end="; ")


def main(device: str) -> None:
    show("import", lambda: importlib.import_module("aiter_lite"), lambda: None)
    import aiter_lite

    logits, slots = torch.randn(4, 256, device=device), torch.randn(4, 8, 256, device=device)
    ids = torch.zeros(4, 8, dtype=torch.int32, device=device)
    gate = {"score": "sigmoid", "bias": logits[0].clone(), "renormalize": True, "num_groups": 8, "topk_groups": 4}
    wait = getattr(torch, torch.device(device).type).synchronize
    show("route", lambda: aiter_lite.route(logits, 8, **gate), wait)
    show("moe_align", lambda: aiter_lite.moe_align(ids, 256, 16), wait)
    show("moe_sum", lambda: aiter_lite.moe_sum(slots, logits), wait)
    show("sample", lambda: aiter_lite.sample(logits, top_k=5, seed=1), wait)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
