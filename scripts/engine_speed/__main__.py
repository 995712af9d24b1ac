"""Times an engine's decode step with and without the plugin: `python scripts/engine_speed vllm`, or `sglang`.

The model has random weights of Qwen3-30B-A3B's shape. The two engines share the GPU, 60 GB each with all 48 layers, and
take turns. aiter_lite must be installed, so that they find its entry points.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import engines
from timeline import KINDS, Kernel

SIDES = {"plain": "0", "plugin": "1"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines.ENGINES)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3, help=f"of {engines.STEPS} steps, for each engine and case")
    parser.add_argument("--options", type=json.loads, default={}, help="more of the engine's arguments, as JSON")
    parser.add_argument("--kernels", action="store_true", help="also list each kernel's time")
    return parser.parse_args()


def main() -> None:
    flags, spawn = parse(), multiprocessing.get_context("spawn")
    cases = [(name, batch) for name in engines.ENGINES[flags.engine].REQUESTS for batch in flags.batch]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as plain,
        ProcessPoolExecutor(1, spawn) as plugin,
    ):
        Path(folder, "config.json").write_text(json.dumps(engines.MODEL | {"num_hidden_layers": flags.layers}))
        pools, arguments = (plain, plugin), (flags.engine, folder, flags.batch, flags.options)
        started = [pool.submit(engines.start, on, *arguments) for pool, on in zip(pools, SIDES.values(), strict=True)]
        print(*{each.result() for each in started}, "Microseconds a step, plain and then with the plugin.")
        for case in cases:
            rounds = [[pool.submit(engines.step_us, *case).result() for pool in pools] for _ in range(flags.rounds)]
            before, after = map(statistics.median, zip(*rounds, strict=True))
            each_round = " ".join(f"{first / second:.3f}" for first, second in rounds)
            print(f"{case[0]}, batch {case[1]}: {before:.0f} {after:.0f} = {before / after:.3f}x ({each_round})")
        for case in cases:  # last, since a profiler that has once been attached slows launches
            show(case, [pool.submit(engines.kernel_us, *case).result() for pool in pools], flags.kernels)


def show(case: tuple[str, int], sides: list[list[Kernel]], each_kernel: bool) -> None:
    totals = [
        " ".join([kind, *(f"{sum(each.us for each in side if each.kind == kind):.0f}" for side in sides)])
        for kind in KINDS
    ]
    print(f"{case[0]}, batch {case[1]}: {'; '.join(totals)}")
    for name, side in zip(SIDES, sides, strict=True):
        for each in side if each_kernel else ():
            print(f"    {name:7}{each.kind:8}{each.us:8.1f} in {each.launches:5.1f} of {each.name[:100]}")


if __name__ == "__main__":
    main()
