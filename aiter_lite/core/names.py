"""Switches, dtypes and paths as people type them, in variables, flags and files. For archs see `target_named`.

Each parser takes the name to blame, and raises ValueError for a value whose meaning is in doubt.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

SWITCHES = dict.fromkeys(["1", "true", "t", "yes", "y", "on", "enable", "enabled"], True) | dict.fromkeys(
    ["0", "false", "f", "no", "n", "off", "disable", "disabled", "none"], False
)
SHORT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
DTYPES = {
    **dict.fromkeys(["float32", "fp32", "f32", "float"], torch.float32),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], torch.float16),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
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
    return DTYPES[dtype_word(name, value)]


def dtype_word(name: str, value: object, others: Sequence[str] = ()) -> str:
    """A spelling of a dtype, or one of the other words that a table has in its place."""
    text = word(value).removeprefix("torch.")
    if text in DTYPES or text in others:
        return text
    *most, last = *SHORT_NAMES.values(), *others
    raise ValueError(f"{name} must be {', '.join(most)} or {last}, got {value!r}")


def dtype_name(dtype: torch.dtype | None) -> str:
    """torch's, which is also that of the kernels."""
    return str(dtype).removeprefix("torch.").lower()


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def as_flags(options: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in options.items():
        words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return words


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
