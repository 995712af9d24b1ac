"""`aiter-lite check`."""

import argparse
import platform
import textwrap
import time
from collections.abc import Callable
from typing import Any

import torch

from aiter_lite import models, settings
from aiter_lite.bench import (
    check_align,
    check_fused,
    check_routing,
    check_vocab,
    measure,
    report,
    timing,
    trial_process,
)
from aiter_lite.bench.align_case import AlignCase
from aiter_lite.bench.flags import add_device, add_op, any_device
from aiter_lite.bench.routing_cases import RoutingCase
from aiter_lite.bench.sum_case import SumCase
from aiter_lite.bench.trial import Case, Trial
from aiter_lite.bench.trial_process import Answer, Job
from aiter_lite.bench.vocab_cases import VocabCase
from aiter_lite.bench.vocab_contenders import Request
from aiter_lite.commands import output, prebuild
from aiter_lite.dispatch import Shape, modules_of
from aiter_lite.jit.cache import entry_name
from aiter_lite.target import Target, is_supported, target_of

SUMMARY = "Check every kernel of a device against the references, time a few, and print a report to share."
EPILOG = """examples:
  aiter-lite check
  aiter-lite check --device cuda:1 --no-timing --json

Exits with 1 if a case, a build or a timing fails (the others still run), and with 2 on bad arguments."""

OPERATORS = [*dict(check_routing.ENTRY_POINTS), *check_fused.OPERATORS, "moe_align", "moe_sum", *check_vocab.PATHS]
OPERATORS += ["top_k_sampling"]
SHOWN_ERRORS, SHOWN_CHARACTERS = 12, 600  # in the text; the JSON has all

Facts = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser, any_device)
    add_op(parser, OPERATORS)
    parser.add_argument("--no-timing", action="store_true", help="only check")
    output.add_json(parser)


def run(flags: argparse.Namespace) -> int:
    started, device, ops = time.perf_counter(), flags.device, flags.op or OPERATORS
    # Another kind of device runs plain torch. It gets the CPU's cases, and has no module to build or time.
    has_kernels = is_supported(device)
    target = target_of(device if has_kernels else torch.device("cpu"))
    chosen = [trial for trial in trials(target, device) if trial.case.op in ops]
    modules = _build([trial.module for trial in chosen], target) if has_kernels else {}
    broken = {shape: f"BuildError: {each.error}" for shape, each in modules.items() if each.error}
    parts = [(each.module, part) for each in chosen for part in modules_of(each.module, target)]
    errors = {shape: broken[part] for shape, part in parts if part in broken}
    failures = iter(_answers("checking", Trial.failure, [each for each in chosen if each.module not in errors], device))
    results = [
        {"op": each.case.op, "case": str(each), "error": errors.get(each.module) or next(failures)} for each in chosen
    ]
    # A module that failed a check may hang or crash, and its time would mean nothing.
    failed = {trial.module for trial, result in zip(chosen, results, strict=True) if result["error"]}
    sound = set() if flags.no_timing else modules.keys() - failed
    timed = [case for case in _timed_cases() if case.module in sound and case.built_for()["op"] in ops]
    timings = list(map(_timing, timed, _answers("timing", _time, timed, device)))
    passed = not any(each["error"] for each in results + timings)
    facts: Facts = report.environment(device) | {
        "python": platform.python_version(),
        "system": platform.platform(),
        "compilers": sorted({each.entry.facts()["compilers"] for each in modules.values() if each.entry}),
        "checks": results,
        "timings": timings,
        "passed": passed,
        "seconds": round(time.perf_counter() - started, 1),
    }
    output.show(flags, facts, _as_text(facts))
    return int(not passed)


def trials(target: Target, device: torch.device) -> list[Trial]:
    """All that is checked: the target's rows of the capability table, with tensors on the device."""
    kinds = (check_routing, check_fused, check_align, check_vocab)
    cases: list[Case] = [case for kind in kinds for case in kind.cases(target)]
    found = [Trial(case) for case in cases]
    if device.type == "cuda":
        # Each operator's first case. top_k_sampling has sample's kernel, and a generator that a graph cannot hold.
        for op in (op for op in OPERATORS if op != "top_k_sampling"):
            first = next(case for case in cases if case.op == op)
            found += [Trial(first, "stream"), Trial(first, "graph")]
    return found


def _build(shapes: list[Shape], target: Target) -> dict[Shape, prebuild.Outcome]:
    """Builds, in parallel, the modules that a call would not find. With AITER_LITE_NO_JIT, that call reports them."""
    specs = {part: part.spec(target) for shape in dict.fromkeys(shapes) for part in modules_of(shape, target)}
    names = {shape: entry_name(spec) for shape, spec in specs.items()}
    outcomes = {name: prebuild.look_up(name, specs[shape], settings.search_path()) for shape, name in names.items()}
    missing = {name: each.spec for name, each in outcomes.items() if not each.entry}
    if missing and not settings.is_frozen():
        built = prebuild.build_all(missing, settings.cache_folder(), prebuild.default_jobs())
        outcomes |= zip(missing, built, strict=True)
    return {shape: outcomes[name] for shape, name in names.items()}


def _answers(
    doing: str, work: Callable[[Job, torch.device], Answer], jobs: list[Job], device: torch.device
) -> list[Answer | str]:
    found: list[Answer | str] = []
    on_gpu = device.type == "cuda"
    for answer in trial_process.answers(work, jobs, device) if on_gpu else (work(job, device) for job in jobs):
        found.append(answer)
        report.show_progress(f"{doing}: {len(found)} of {len(jobs)} done")
    report.show_progress("")
    return found


def _timed_cases() -> list[measure.Case]:
    """A step of decoding and one of prefill. Their modules are among those checked."""
    routers = [("topk_softmax", models.table()["qwen3"]), ("biased_grouped_topk", models.table()["deepseek-v3"])]
    requests = [("topk", 1, 20), ("sample", 1, 20), ("sample", 64, 20), ("sample", 1, 0), ("mask_logits", 1, 20)]
    return [
        *(RoutingCase(op, model.routing(), tokens, scale=model.scale) for op, model in routers for tokens in (1, 1024)),
        *(AlignCase(256, 8, 64, tokens) for tokens in (1, 1024)),
        *(SumCase(torch.bfloat16, 8, 7168, tokens) for tokens in (1, 1024)),
        *(VocabCase(Request(op, torch.float32, batch, 151936, k, 0.9)) for op, batch, k in requests),
    ]


def _time(case: measure.Case, device: torch.device) -> dict[str, float] | str:
    times, step = {}, "its inputs"
    try:
        inputs = case.inputs(device)
        for step, call in case.calls(device).items():
            times[step] = timing.device_us(call, inputs)
    except Exception as failure:  # such as no memory, or a call that this runtime cannot capture
        return f"while timing {step}, {type(failure).__name__}: {failure}"
    return times


def _timing(case: measure.Case, answer: dict[str, float] | str) -> Facts:
    values = case.built_for() | case.called_with()
    shown = ("dtype", "num_experts", "num_groups", "hidden_size", "vocab", "topk", "top_p", "num_tokens", "batch")
    name = " ".join([str(values["op"]), *(f"{key}={values[key]}" for key in shown if values.get(key))])
    times, error = ({}, answer) if isinstance(answer, str) else (answer, None)
    return {"case": name, "device_us": times, "error": error}


def _as_text(facts: Facts) -> str:
    checks, timings = facts["checks"], facts["timings"]
    by_op = {op: [not each["error"] for each in checks if each["op"] == op] for op in OPERATORS}
    counts = [{"operator": op, "passed": f"{sum(each)} of {len(each)}"} for op, each in by_op.items() if each]
    compilers = "; ".join(facts["compilers"]) or "none"
    parts = [
        f"{report.header(facts)}\nPython {facts['python']} on {facts['system']}\nCompilers: {compilers}",
        output.table(counts, left=True),
    ]
    if rows := [_time_cells(each) for each in timings if not each["error"]]:
        parts.append(f"Device time, us a call\n{output.table(rows, left=True)}")
    parts += _errors(checks + timings)
    tally = f"{sum(not each['error'] for each in checks)} of {len(checks)} checks passed"
    if len(rows) < len(timings):
        tally = f"{len(timings) - len(rows)} of {len(timings)} timings failed, and {tally}"
    return "\n\n".join([*parts, f"{'PASSED' if facts['passed'] else 'FAILED'}: {tally}, in {facts['seconds']:.0f} s."])


def _time_cells(timed: Facts) -> output.Cells:
    ours, plain = timed["device_us"]["aiter_lite"], timed["device_us"]["torch"]
    return {
        "case": timed["case"],
        "aiter_lite": f"{ours:.2f}",
        "torch": f"{plain:.2f}",
        "uplift": f"{plain / ours:.1f}x",
    }


def _errors(results: list[Facts]) -> list[str]:
    """Cases with the same error are told once."""
    groups: dict[str, list[Facts]] = {}
    for result in results:
        if result["error"]:
            groups.setdefault(result["error"], []).append(result)
    texts = []
    for error, (first, *others) in list(groups.items())[:SHOWN_ERRORS]:
        more = f" (and {output.counted(len(others), 'other case')})" if others else ""
        cut = error[:SHOWN_CHARACTERS].rstrip() + (" ..." if len(error) > SHOWN_CHARACTERS else "")
        texts.append(f"FAILED {first['case']}{more}\n{textwrap.indent(cut, '  ')}")
    hidden = len(groups) - len(texts)
    return texts + [f"{output.counted(hidden, 'more error')}: --json lists every case in full."] * bool(hidden)
