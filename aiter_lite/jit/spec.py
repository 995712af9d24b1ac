"""The description of one module, and the self-contained sources rendered from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import jinja2

from aiter_lite import settings
from aiter_lite.target import Target

LOCAL_INCLUDE = re.compile(r'#include "(.+)"')
_FAMILIES = {
    "module_topk": "routing",
    "module_gate": "routing",
    "module_align": "experts",
    "module_fused": "fused",
    "module_sample": "sampling",
}


@dataclass(frozen=True)
class Spec:
    module: str
    target: Target
    label: str  # for people who list the cache
    constants: Mapping[str, object]  # what the templates see
    options: Mapping[str, object] = field(default_factory=dict)  # what asks for it, in a manifest or as flags

    @property
    def family(self) -> str:
        """Its folder in templates/."""
        return _FAMILIES[self.module]

    def render(self, template: str) -> str:
        return _inline_headers(self.instantiate(template), f"{template}.j2", set())

    def instantiate(self, template: str) -> str:
        """The few lines that are particular to this module, with their #includes."""
        return _TEMPLATES.get_template(f"{self.family}/{template}.j2").render(self.constants, target=self.target)

    def prebuild_command(self) -> list[str]:
        return ["aiter-lite", "prebuild", "--arch", self.target.arch, *as_flags(self.options)]


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def as_flags(options: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in options.items():
        words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return words


def _compiled_templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(settings.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,  # it would cost the import more than it saves
    )
    for name in templates.list_templates(["j2"]):
        templates.get_template(name)
    return templates


# At import, since compiling them takes several times as long as all the rest of a warm module's first call.
_TEMPLATES = _compiled_templates()


def _inline_headers(text: str, name: str, seen: set[str]) -> str:
    """Pastes in each header of kernels/ once, so that the text that is hashed is the text that is compiled."""
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), start=1):
        include = LOCAL_INCLUDE.fullmatch(line)
        if include and (header := include[1]) not in seen:
            seen.add(header)
            lines.append(_inline_headers((settings.KERNELS / header).read_text(encoding="utf-8"), header, seen))
            lines.append(f'#line {number + 1} "{name}"')
        else:
            lines.append("" if include or line == "#pragma once" else line)
    return "\n".join(lines) + "\n"
