"""The capability table, configs/capabilities.toml: which kernels a shape gets on a target."""

import functools
import tomllib
from dataclasses import dataclass, field
from typing import NamedTuple

from aiter_lite import settings
from aiter_lite.target import Target

FILE = settings.CONFIGS / "capabilities.toml"


class Query(NamedTuple):
    """All that the table knows of a shape."""

    module: str  # the list of rows
    dtype: str
    num_experts: int = 1
    k: int = 1
    groups: int = 1
    hashed: bool = False

    def variants(self, target: Target) -> list["Row"]:
        return variants(self.module, target, *self[1:])


@dataclass(frozen=True)
class Row:
    """One row of the table. A condition that is left out always holds; ranges include both ends."""

    backend: str
    kernel: str
    archs: list[str] | None = None
    wave: int | None = None
    dtypes: list[str] | None = None
    experts: list[int] | None = None
    k: list[int] | None = None
    groups: list[int] | None = None
    hashed: bool | None = None
    most_rows: int | None = None
    lanes: int | None = None
    threads: int | None = None
    cluster: int = 1
    pdl: str = "off"
    any_layout: bool = False  # set by dispatch, for a router's kernel that takes unaligned and strided rows
    line: int = field(default=0, compare=False)  # of the file

    @property
    def symbol(self) -> str:
        """The kernel's name in a profile. Rows with the same one share its code."""
        if self.any_layout:
            return f"{self.kernel}_of_any_layout"
        return f"{self.kernel}_of_{self.lanes or self.threads}" if self.threads else self.kernel

    def serves(self, target: Target) -> bool:
        return (
            self.backend == target.backend
            and (self.archs is None or target.arch in self.archs)
            and (self.wave is None or self.wave == target.wave_size)
        )

    def matches(self, target: Target, dtype: str, num_experts: int, k: int, groups: int, hashed: bool) -> bool:
        return (
            self.serves(target)
            and (self.dtypes is None or dtype in self.dtypes)
            and (self.experts is None or self.experts[0] <= num_experts <= self.experts[1])
            and (self.k is None or self.k[0] <= k <= self.k[1])
            and (self.groups is None or self.groups[0] <= groups <= self.groups[1])
            and (self.hashed is None or self.hashed == hashed)
        )


@functools.cache
def table() -> dict[str, list[Row]]:
    text = FILE.read_text(encoding="utf-8")
    numbers = (number for number, line in enumerate(text.splitlines(), start=1) if line.lstrip().startswith("{"))
    modules = tomllib.loads(text)
    del modules["targets"]  # for the docs and the tests
    return {module: [Row(**row, line=next(numbers)) for row in rows] for module, rows in modules.items()}


def variants(
    module: str, target: Target, dtype: str, num_experts: int = 1, k: int = 1, groups: int = 1, hashed: bool = False
) -> list[Row]:
    """The rows that are the first match for some row count, by ascending `most_rows`. The last has no limit."""
    chosen: list[Row] = []
    covered = 0
    for row in table()[module]:
        if not row.matches(target, dtype, num_experts, k, groups, hashed):
            continue
        if row.most_rows is None:
            return [*chosen, row]
        if row.most_rows > covered:
            chosen.append(row)
            covered = row.most_rows
    raise ValueError(
        f"the capability table has no {module} kernel for {dtype}, E={num_experts}, k={k} on {target.arch}"
    )
