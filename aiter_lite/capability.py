"""The capability table, configs/capabilities.toml: which kernels a shape gets on a target."""

import functools
import tomllib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from aiter_lite import choices, names, settings, tuned, tuned_query
from aiter_lite.choices import Choice
from aiter_lite.errors import BuildError
from aiter_lite.target import Target, target_named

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

    def listed(self, target: Target) -> list["Row"]:
        """The rows of the table that are the first match for some row count, whatever has been tuned."""
        chosen: list[Row] = []
        covered = 0
        for row in table()[self.module]:
            if not row.matches(target, *self[1:]):
                continue
            if row.most_rows is None:
                return [*chosen, row]
            if row.most_rows > covered:
                chosen.append(row)
                covered = row.most_rows
        shape = f"{self.dtype}, E={self.num_experts}, k={self.k}"
        raise ValueError(f"the capability table has no {self.module} kernel for {shape} on {target.arch}")

    def choices(self, target: Target) -> list[Choice]:
        return choices.legal(self.module, target, self.num_experts, self.k, self.groups, self.hashed)

    def key(self) -> dict[str, Any]:
        """What a tuned entry is found by."""
        return tuned_query.plain(self._asdict())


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
    line: int = field(default=0, compare=False)  # of the file, or 0 for a tuned row
    origin: tuned.Origin | None = field(default=None, compare=False)

    @property
    def symbol(self) -> str:
        """The kernel's name in a profile. Rows with the same one share its code."""
        if self.any_layout:
            return f"{self.kernel}_of_any_layout"
        return f"{self.kernel}_of_{self.lanes or self.threads}" if self.threads else self.kernel

    def choice(self, target: Target) -> Choice:
        """Without what the target ignores."""
        cluster, pdl = self.cluster if target.has_clusters else 1, self.pdl if target.has_pdl else "off"
        return Choice(self.kernel, self.lanes, self.threads, cluster, pdl)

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
    return {module: [_row(row, next(numbers)) for row in rows] for module, rows in modules.items()}


def _row(fields: dict[str, Any], line: int) -> Row:
    """With its names as queries spell them, since a condition in another spelling would never hold."""
    row = Row(**fields, line=line)
    try:
        archs = row.archs and [target_named(arch).arch for arch in row.archs]
        dtypes = row.dtypes and [names.dtype_word("dtypes", dtype, ("computed", "mixed")) for dtype in row.dtypes]
    except ValueError as error:
        raise BuildError(f"{FILE}:{line}: {error}") from error
    return replace(row, archs=archs, dtypes=dtypes)


def variants(
    module: str, target: Target, dtype: str, num_experts: int = 1, k: int = 1, groups: int = 1, hashed: bool = False
) -> list[Row]:
    """A shape's rows, by ascending `most_rows`; the last has no limit. A tuned entry's come before the table's."""
    query = Query(module, dtype, num_experts, k, groups, hashed)
    if target.backend == "cpu" or not (found := tuned.find(target.arch, query.key(), lambda: query.choices(target))):
        return query.listed(target)
    steps, origin = found
    rows = [Row(target.backend, **choice._asdict(), most_rows=most, origin=origin) for most, choice in steps]
    if rows[-1].kernel != choices.APART.kernel:
        return rows
    fused = cut(query.listed(target), max(most or 0 for most, _ in steps))
    return [*(replace(row, line=0, origin=origin) for row in fused), rows[-1]]


def cut(rows: list[Row], most: int) -> list[Row]:
    """Those of a fused operator's rows that are one launch, for no more than so many tokens."""
    pairs = zip([0, *(row.most_rows or 0 for row in rows)], rows, strict=False)
    return [replace(row, most_rows=min(row.most_rows, most)) for below, row in pairs if row.most_rows and below < most]
