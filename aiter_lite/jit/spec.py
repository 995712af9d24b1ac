"""The description of one module, and the self-contained sources rendered from it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from aiter_lite.core import names, settings
from aiter_lite.core.errors import BuildError
from aiter_lite.core.target import Target

LOCAL_INCLUDE = re.compile(r'#include "(.+)"')


@dataclass(frozen=True)
class Spec:
    module: str
    target: Target
    label: str  # for people who list the cache
    constants: Mapping[str, object]  # what the templates see
    options: Mapping[str, object] = field(default_factory=dict)  # what asks for it, in a manifest or as flags
    family: str = ""  # its folder in templates/
    root: Path = settings.ROOT  # whose templates/ and kernels/ come before aiter_lite's own

    def render(self, template: str) -> str:
        outside = None if self.root == settings.ROOT else self.root / "kernels"
        return _inline_headers(self.instantiate(template), f"{template}.j2", set(), outside)

    def instantiate(self, template: str) -> str:
        """The few lines that are particular to this module, with their #includes."""
        try:
            found = _templates(self.root).get_template(f"{self.family}/{template}.j2")
            return found.render(self.constants, target=self.target)
        except jinja2.TemplateError as error:
            raise BuildError(
                f"Cannot render templates/{self.family}/{template}.j2 of {self.root}: {error!r}"
            ) from error

    def prebuild_command(self) -> list[str]:
        return ["aiter-lite", "prebuild", "--arch", self.target.arch, *names.as_flags(self.options)]


@functools.cache
def _templates(root: Path) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([root / "templates", settings.TEMPLATES]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,  # it would cost the import more than it saves
    )


# At import, since compiling them takes several times as long as all the rest of a warm module's first call.
for _name in _templates(settings.ROOT).list_templates(["j2"]):
    _templates(settings.ROOT).get_template(_name)


def _inline_headers(text: str, name: str, seen: set[str], outside: Path | None = None) -> str:
    """Pastes in each header of kernels/ once, so that the text that is hashed is the text that is compiled."""
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), start=1):
        include = LOCAL_INCLUDE.fullmatch(line)
        if include and (header := include[1]) not in seen:
            seen.add(header)
            path = (outside if outside and (outside / header).exists() else settings.KERNELS) / header
            lines.append(_inline_headers(path.read_text(encoding="utf-8"), header, seen, outside))
            lines.append(f'#line {number + 1} "{name}"')
        else:
            lines.append("" if include or line == "#pragma once" else line)
    return "\n".join(lines) + "\n"
