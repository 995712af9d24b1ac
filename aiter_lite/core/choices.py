"""What `aiter-lite tune` may vary, which is also all that a tuned row may hold."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from aiter_lite.core.models import Model
from aiter_lite.core.target import Target

THREADS = (128, 64, 256)  # the usual sizes of a block


class Choice(NamedTuple):
    """A kernel and its constants, as in a row of the capability table."""

    kernel: str
    lanes: int | None = None
    threads: int | None = None
    cluster: int = 1
    pdl: str = "off"

    def fields(self) -> dict[str, object]:
        """Those that are not at their defaults."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}

    def __str__(self) -> str:
        return " ".join(str(value) if name == "kernel" else f"{name}={value}" for name, value in self.fields().items())


# A fused operator chooses only this: the capability table's one launch, and from some row count on two steps.
FUSED, APART = Choice("fused"), Choice("apart")


class Tunables(NamedTuple):
    """What `tune` may vary. Any two choices for one key must give the same bits, so that its rows may mix them.

    Args:
        sizes: the row counts to measure.
        kernels: `kernels(query, target)` gives the choices, each of which is tried with every `pdl`. A fused operator
            needs none.
        timed_with: options of its case that `tune` takes as flags, with their defaults.
        for_model: the keys that `tune --model` measures.
        representative: of the keys that share an entry, the one to measure.
    """

    sizes: Sequence[int]
    kernels: Callable[[Any, Target], Iterable[Choice]] | None = None
    timed_with: Mapping[str, int] = {}
    for_model: Callable[[Model], Iterable[Any]] = lambda _: ()
    representative: Callable[[list[Any]], Any] = lambda keys: keys[0]

    def choices(self, query: object, target: Target) -> list[Choice]:
        if not self.kernels:
            return [FUSED, APART]
        pdls = ("late", "early", "off") if target.has_pdl else ("off",)
        kernels = [each for each in self.kernels(query, target) if each.cluster == 1 or target.has_clusters]
        return [each._replace(pdl=pdl) for each in kernels for pdl in pdls]
