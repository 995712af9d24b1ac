"""The description of one module, and the self-contained sources rendered from it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import jinja2

from aiter_lite import settings
from aiter_lite.target import Target

_LOCAL_INCLUDE = re.compile(r'#include "(.+)"')


@dataclass(frozen=True)
class Spec:
    module: str  # its folder in templates/
    target: Target
    label: str  # for people who list the cache
    constants: Mapping[str, object]  # what the templates see

    def render(self, template: str) -> str:
        text = _templates().get_template(f"{self.module}/{template}.j2").render(self.constants, target=self.target)
        return _inline_headers(text, f"{template}.j2", set())


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(settings.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _inline_headers(text: str, name: str, seen: set[str]) -> str:
    """Pastes in each header of kernels/ once, so that the text that is hashed is the text that is compiled."""
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), start=1):
        include = _LOCAL_INCLUDE.fullmatch(line)
        if include and (header := include[1]) not in seen:
            seen.add(header)
            lines.append(_inline_headers((settings.KERNELS / header).read_text(encoding="utf-8"), header, seen))
            lines.append(f'#line {number + 1} "{name}"')
        else:
            lines.append("" if include or line == "#pragma once" else line)
    return "\n".join(lines) + "\n"
