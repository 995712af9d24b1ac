"""Reads what a shared object asks of the process that loads it, and runs none of it."""

import struct
from typing import NamedTuple

_MAGIC, _SHARED_OBJECT = b"\x7fELF\x02\x01", 3  # 64 bits, little-endian
_MACHINES = {62: "x86_64", 183: "aarch64"}
_DYNAMIC, _DYNSYM = 6, 11  # types of section
_NEEDED, _INIT, _INIT_ARRAY = 1, 12, 25  # tags of the dynamic section
_GLOBAL, _FUNCTION = 1, 2  # a symbol's binding, and its type


class Linkage(NamedTuple):
    machine: str
    libraries: list[str]
    imports: list[str]  # without the weak ones, which may be missing
    exports: list[str]  # functions only
    has_initializers: bool


def linkage(code: bytes) -> Linkage:
    """Raises ValueError for what is no shared object."""
    try:
        magic, kind, machine, start, count = struct.unpack_from("<6s10xHH20xQ12xH", code)
        if (magic, kind) != (_MAGIC, _SHARED_OBJECT):
            raise ValueError
        sections = list(struct.iter_unpack("<4xI16xQQI20x", code[start : start + 64 * count]))
        contents = [code[offset : offset + size] for _, offset, size, _ in sections]
        types = [section[0] for section in sections]
        tags = list(struct.iter_unpack("<qQ", contents[types.index(_DYNAMIC)]))
        symbols = list(struct.iter_unpack("<IBxH16x", contents[types.index(_DYNSYM)]))
        names: bytes = contents[sections[types.index(_DYNSYM)][3]]
    except (struct.error, IndexError, ValueError):
        raise ValueError("it is not a 64-bit shared object") from None

    def name(offset: int) -> str:
        return names[offset:].partition(b"\0")[0].decode(errors="replace")

    return Linkage(
        _MACHINES.get(machine, f"ELF machine {machine}"),
        [name(value) for tag, value in tags if tag == _NEEDED],
        [name(offset) for offset, info, section in symbols if not section and info >> 4 == _GLOBAL],
        [name(offset) for offset, info, section in symbols if section and info & 15 == _FUNCTION],
        any(tag in (_INIT, _INIT_ARRAY) for tag, _ in tags),
    )
