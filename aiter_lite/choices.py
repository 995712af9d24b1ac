"""The kernels and constants that can serve a shape: what `aiter-lite tune` tries, and all that a tuned row may hold.

Any two kernels for one shape give the same bits, so its rows may mix them freely.
"""

import itertools
from typing import NamedTuple

from aiter_lite.target import Target

THREADS = (128, 64, 256)  # with more, the queues of "teams" may not fit in shared memory
KEYS_PER_LANE = 32
RANKS_PER_LANE = {"teams": 4, "sieve": 2, "hash": 8}
LEAST_LANES = {"teams": 2, "sieve": 8, "hash": 2}


class Choice(NamedTuple):
    """As in a row of configs/capabilities.toml."""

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


def legal(module: str, target: Target, num_experts: int, k: int, groups: int, hashed: bool) -> list[Choice]:
    """The arguments are a capability.Query's."""
    if module in ("gate", "route_and_align"):
        return [FUSED, APART]
    clusters = (1, 2, 4, 8) if target.has_clusters else (1,)
    kinds = {
        "route": _routers(target, num_experts, k, groups, hashed),
        "moe_align": [
            Choice("align", None, threads, cluster)
            for threads in ((256, 512) if num_experts <= 256 else (512,))
            for cluster in clusters
        ],
        "moe_sum": [Choice("sum", None, threads) for threads in THREADS],
        "module_sample": [Choice("chunks", cluster=cluster) for cluster in clusters],
    }
    pdls = ("late", "early", "off") if target.has_pdl else ("off",)
    return [kind._replace(pdl=pdl) for kind in kinds.get(module, []) for pdl in pdls]


def _routers(target: Target, num_experts: int, k: int, groups: int, hashed: bool) -> list[Choice]:
    if num_experts > 1024 or k > 64 or groups > 32:
        return []  # "general", whose bits depend on its threads
    kernels = ["hash"] if hashed else ["sieve"] if groups > 1 else ["teams", "sieve"]
    return [
        Choice(kernel, lanes, threads)
        for kernel, lanes, threads in itertools.product(kernels, (2, 4, 8, 16, 32, 64), THREADS)
        if max(LEAST_LANES[kernel], groups) <= lanes <= target.wave_size
        and num_experts <= lanes * KEYS_PER_LANE
        and k <= lanes * RANKS_PER_LANE[kernel]
    ]
