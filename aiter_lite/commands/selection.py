"""The flags with which `prebuild` and `explain` choose modules: models, manifests, a sweep, and the archs."""

import argparse
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from aiter_lite import hf_config, jit, models, names, shapes
from aiter_lite.commands import parsing
from aiter_lite.commands.parsing import comma_list
from aiter_lite.dispatch import DTYPES, SHORT_NAMES, Shape, modules_of
from aiter_lite.jit import cache, manifest
from aiter_lite.jit.spec import flag
from aiter_lite.ops.module_topk import SCORES
from aiter_lite.target import Target, target_named, target_of

MOST_MODULES = 4096
_OPTIONS = (*shapes.SIZES, *shapes.OPERATORS["gate"].takes)

Served = models.Model | models.Dense


def add_flags(parser: argparse.ArgumentParser, with_arch: bool = True) -> None:
    add = parser.add_argument_group("modules", "Any of these, as often as needed. The lists add up.").add_argument
    add(
        "--model",
        type=_models,
        action="extend",
        metavar="NAME,...",
        help=f"the modules that serve {parsing.model_names()}",
    )
    paths: dict[str, Any] = {"type": parsing.path, "action": "extend", "nargs": "+"}
    add("--config", **paths, metavar="PATH", help="the same for a Hugging Face config.json, or its folder")
    add("--manifest", **paths, metavar="FILE", help="what a run recorded with AITER_LITE_RECORD=FILE")

    def values(name: str, parse: Any, metavar: str, text: str) -> None:
        add(name, type=comma_list(parse), action="extend", metavar=f"{metavar},...", help=text)

    values("--op", parsing.one_of(shapes.OPERATORS), "OP", f"a sweep of {', '.join(shapes.OPERATORS)}")
    if with_arch:
        text = "such as sm_90,gfx942,x86-64-v3 (default: a manifest's, else this machine's GPUs or CPU)"
        add("--arch", type=_targets, action="extend", metavar="ARCH,...", help=text)
    values("--dtype", _short_dtype, "D", "fp32, fp16 or bf16: a sweep's logits, or a model's activations")

    add = parser.add_argument_group(
        "a sweep", "Every combination of the values that fits. Routers need --dtype, --num-experts and --topk."
    ).add_argument
    values("--num-experts", parsing.count, "E", "routed experts")
    values("--topk", parsing.count, "K", "routed picks, without shared experts")
    values("--score", parsing.one_of(SCORES), "S", f"{', '.join(SCORES)} (default: the operator's)")
    add("--renormalize", action=argparse.BooleanOptionalAction, help="(default: both, but not for topk_sigmoid)")
    values("--bias", _bias, "D", "the bias's dtype, or none (default: fp32 for biased_grouped_topk, else none)")
    values("--num-groups", parsing.count, "G", "equal runs of experts")
    values("--topk-groups", parsing.count, "N", "groups to pick from")
    values("--num-shared-experts", parsing.count_or_zero, "N", "also moe_fused_gate's num_fused_shared_experts")
    values("--weight-dtype", _short_dtype, "D", "of gate's weight (default: --dtype, which is that of `hidden`)")
    values("--logits-dtype", _short_dtype, "D", "gate's logits_dtype (default: fp32)")
    for name, what in [("softcap", "a cap"), ("hash_table", "a hash table"), ("num_valid", "a count of valid rows")]:
        add(flag(name), action="store_const", const=True, help=f"for calls with {what}")


def chosen(flags: argparse.Namespace) -> dict[str, jit.Spec]:
    """The modules, each once, by the names of their entries. Raises ValueError before anything is built."""
    specs: dict[str, jit.Spec] = {}
    for shape, target in shapes_of(flags):
        for spec in (part.spec(target) for part in modules_of(shape, target)):
            specs.setdefault(cache.entry_name(spec), spec)
    return specs


def shapes_of(
    flags: argparse.Namespace, of_model: Callable[[Served], list[Shape]] = lambda model: model.shapes()
) -> list[tuple[Shape, Target]]:
    if not (flags.model or flags.config or flags.manifest or flags.op):
        raise ValueError("pass --model, --config, --manifest or --op")
    given = {name: value for name in _OPTIONS if (value := getattr(flags, name)) is not None}
    given = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    _refuse_unused(given, flags.op or [], bool(flags.model or flags.config))
    dtypes = [DTYPES[dtype] for dtype in given.get("dtype", [])]
    served: list[Served] = [replace(model, activations=dtype) for model in flags.model or [] for dtype in dtypes]
    if flags.op or not dtypes:  # a dtype that a sweep needs takes nothing from a model
        served = [*(flags.model or []), *served]
    for path in flags.config or []:
        served += _of_config(path, dtypes, also_its_own=bool(flags.op))
    wanted = [shape for model in served for shape in of_model(model)] + _sweep(flags.op or [], given)
    pairs = list(itertools.product(wanted, flags.arch or _own_targets())) if wanted else []
    pairs += [pair for file in flags.manifest or [] for pair in _recorded(file, flags.arch)]
    _refuse_many(len(unique := dict.fromkeys(pairs)))
    return list(unique)


def _of_config(path: Path, dtypes: list[torch.dtype], also_its_own: bool) -> list[Served]:
    found = (hf_config.read(path) if dtypes and also_its_own else []) + hf_config.read(path, dtypes)
    if isinstance(found[0], models.Dense):
        print(f"{found[0].name} has no experts, so only its samplers are chosen.", file=sys.stderr)
    return found


def _refuse_unused(given: dict[str, list[Any]], ops: list[str], has_model: bool) -> None:
    """A size that an operator takes at run time is fine, as it is for `bench`."""
    used = {name for op in ops for name in (*shapes.SIZES, *shapes.OPERATORS[op].options)}
    for name in given:
        if name not in used and not (name == "dtype" and has_model):
            takers = [op for op, operator in shapes.OPERATORS.items() if name in operator.options]
            raise ValueError(f"{flag(name)} is only for --op {', '.join(takers)}")


def _refuse_many(count: int) -> None:
    if count > MOST_MODULES:
        raise ValueError(f"that makes {count} combinations, and the limit is {MOST_MODULES}: split the command")


def _sweep(ops: list[str], given: dict[str, list[Any]]) -> list[Shape]:
    """Skips combinations that do not fit, but refuses a value that is in none that does."""
    found: list[Shape] = []
    fitting: set[tuple[str, object]] = set()
    misfits: dict[tuple[str, object], Exception] = {}
    for op in ops:
        operator = shapes.OPERATORS[op]
        renormalize = [False] if op == "topk_sigmoid" else [False, True]
        offered: dict[str, list[Any]] = {"op": [op], "renormalize": renormalize, **given}
        if op == "biased_grouped_topk" and given.get("bias") == [None]:
            raise ValueError(f"{op} has a bias, so --bias cannot be none")
        lists = {name: offered[name] for name in operator.options if name in offered}
        _refuse_many(math.prod(map(len, lists.values())))
        for combination in itertools.product(*lists.values()):
            pairs = list(zip(lists, combination, strict=True))
            try:
                found.append(shapes.parse({name: value for name, value in pairs if value is not None}, flag))
            except ValueError as error:
                misfits = dict.fromkeys(pairs, error) | misfits
            else:
                fitting.update(pairs)
    for pair, misfit in misfits.items():
        if pair not in fitting:
            raise misfit
    return found


def _recorded(file: Path, targets: list[Target] | None) -> Iterator[tuple[Shape, Target]]:
    place = f"{file}"
    try:
        lines = manifest.read(file)
        if not lines:
            raise ValueError("the manifest is empty")
        for line in lines:
            place = f"{file}: line {line.number}"
            shape = shapes.parse(line.options)
            yield from ((shape, target) for target in targets or [target_named(line.arch)])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{place}: {error}") from error


def _own_targets() -> list[Target]:
    devices = parsing.usable_gpus() or [torch.device("cpu")]
    return list(dict.fromkeys(target_of(device, "without --arch, this command") for device in devices))


def _targets(text: str) -> list[Target]:
    """Also with the semicolons or spaces of TORCH_CUDA_ARCH_LIST and PYTORCH_ROCM_ARCH."""
    try:
        return [target_named(arch) for arch in re.split(r"[,;\s]+", names.bare(text))]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _models(text: str) -> list[models.Model]:
    if "/" in text or text.endswith(".json"):
        raise argparse.ArgumentTypeError(f"takes a name from the table, got {text!r}: pass a model's files to --config")
    return parsing.model_list(text)


def _short_dtype(text: str) -> str:
    return SHORT_NAMES[parsing.dtype(text)]


def _bias(text: str) -> str | None:
    return None if names.word(text) == "none" else _short_dtype(text)
