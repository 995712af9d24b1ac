"""Prints docs/api.md, from the signatures and docstrings of the public names."""

import importlib
import inspect
import re
import textwrap
import typing

import torch

MODULES = [
    "aiter_lite",
    "aiter_lite.compat.vllm",
    "aiter_lite.compat.sglang",
    "aiter_lite.compat.infiniops",
    "aiter_lite.distributed",
    "aiter_lite.integrations.transformers",
    "aiter_lite.integrations.vllm",
    "aiter_lite.integrations.sglang",
    "aiter_lite.extend",
]
INTRODUCTION = """# API reference

These names are the public API. `python scripts/api_reference.py > docs/api.md` writes this page from their docstrings.
The [guides and reference pages](../README.md#docs) have the examples, guarantees and limits."""


def is_literal(default: object) -> bool:
    """Other defaults, such as functions and paths, would print differently on each machine."""
    return default is inspect.Parameter.empty or isinstance(default, int | float | str | torch.dtype | None)


def signature(name: str, function: object) -> str:
    """Without annotations, whose text depends on the versions of Python and torch."""
    parameters = [
        each.replace(annotation=each.empty, default=each.default if is_literal(each.default) else ...)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return f"```text\n{textwrap.fill(text, 116, subsequent_indent='    ')}\n```"


def prose(thing: object) -> str:
    """Its own docstring, never an inherited one, with the arguments as a list."""
    text = inspect.cleandoc(thing.__doc__ or "").replace("Args:\n", "")
    if text.startswith(f"{thing.__name__}("):  # what Python makes up for a dataclass that has none
        return ""
    return re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", text))


def describe(name: str, thing: object) -> list[str]:
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        return [signature(name, thing), prose(thing)]
    if inspect.ismodule(thing):
        return [prose(thing)]
    parts = [prose(thing)] if issubclass(thing, Exception) else [signature(name, thing), prose(thing)]
    for attribute in vars(thing):
        if attribute == "__call__" or not attribute.startswith("_"):
            method = getattr(thing, attribute)
            # A field's default may be a function too. A method without a docstring is not promised.
            if getattr(method, "__name__", None) == attribute and (method.__doc__ or attribute == "__call__"):
                parts += describe(f"{name}.{attribute}", method)
    return parts


def reference() -> str:
    parts, first_links = [INTRODUCTION], {}
    for module in map(importlib.import_module, MODULES):
        links, entries = [], []
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if any(f"{other}.".startswith(f"{path}.") for other in MODULES):
                continue
            if typing.get_origin(thing) or not (callable(thing) or inspect.ismodule(thing)):  # an alias or a constant
                links.append(f"`{name}`")
                continue
            title = path.removeprefix("aiter_lite.")
            links.append(link := f"[`{name}`](#{title.replace('.', '').lower()})")
            first = first_links.setdefault(id(thing), link)
            entries += [f"### {title}", *(describe(name, thing) if first == link else [f"The same as {first}."])]
        parts += [f"## {module.__name__}", prose(module), textwrap.fill(", ".join(links), 120), *entries]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(reference())
