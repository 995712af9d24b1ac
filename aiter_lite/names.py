"""Switches, dtypes and paths as people type them, in variables, flags and files. For archs see `target_named`.

Each parser takes the name to blame, and raises ValueError for a value whose meaning is in doubt.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

SWITCHES = dict.fromkeys(["1", "true", "t", "yes", "y", "on", "enable", "enabled"], True) | dict.fromkeys(
    ["0", "false", "f", "no", "n", "off", "disable", "disabled", "none"], False
)
_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], "float16"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
}


def bare(text: str) -> str:
    """Without the spaces, carriage return or quotes that an env file or a script from Windows leaves on a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def word(value: object) -> str:
    return bare(str(value)).lower()


def switch(name: str, value: object) -> bool:
    if value in (False, True):
        return bool(value)
    if isinstance(value, str) and word(value) in SWITCHES:
        return SWITCHES[word(value)]
    raise ValueError(f"{name} must be 1, true, yes or on, or else 0, false, no or off; got {value!r}")


def dtype(name: str, value: object) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype_word(name, value))
    return found


def dtype_word(name: str, value: object, others: Sequence[str] = ()) -> str:
    """torch's name for a dtype, or one of the other words that a table has in its place."""
    text = word(value).removeprefix("torch.")
    if text in _DTYPES or text in others:
        return _DTYPES.get(text, text)
    *most, last = "fp32", "fp16", "bf16", *others
    raise ValueError(f"{name} must be {', '.join(most)} or {last}, got {value!r}")


def path(name: str, text: str) -> Path:
    """A shell leaves the ~ of `--flag=~/x` alone, and env files expand nothing."""
    typed = bare(text)
    if not typed:  # more likely an unset variable than the current folder
        raise ValueError(f"{name} is empty")
    if typed.startswith("$"):
        raise ValueError(f"{name} starts with a variable that no shell expanded: {typed!r}")
    try:
        return Path(typed).expanduser()
    except RuntimeError as error:
        raise ValueError(f"{name} is in a home folder that does not exist: {typed!r}") from error
