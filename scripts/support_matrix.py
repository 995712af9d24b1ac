"""Prints the table of docs/targets.md, from the capability table."""

import itertools
import tomllib

from aiter_lite.core import capability, registry, settings
from aiter_lite.core.target import AMD_ARCHS, Target

EVIDENCE = {"hardware": "**run on hardware**", "emulated": "emulated", "compiled": "only compiled"}
COLUMNS = ["Archs", "Tested", "Routers (lanes to a row)", "Blocks to a row of logits", "Overlapped launch"]
FUSED = ["gate", "route_and_align"]
COLUMNS += [f"Most tokens in the fused `{operator}`" for operator in FUSED]


def cells(arch: str) -> tuple[str, ...]:
    target = Target("hip" if arch in AMD_ARCHS else "cuda" if arch.startswith("sm_") else "cpu", arch)
    tables = {operator.table: capability.table(operator) for operator in registry.operators(installed=False)}
    rows = {name: [row for row in table if row.serves(target)] for name, table in tables.items()}
    routers = []
    for kernel in dict.fromkeys(row.kernel for row in rows["route"]):
        lanes = sorted({row.lanes for row in rows["route"] if row.kernel == kernel and row.lanes})
        routers.append(f"{kernel} ({', '.join(map(str, lanes))})" if lanes else kernel)
    blocks = max(row.cluster for row in rows["module_sample"]) if target.has_clusters else 1
    on_gpu = ["1" if blocks == 1 else f"1 to {blocks}", "yes" if target.has_pdl else "no"]
    on_gpu += [str(most_fused_rows(rows[operator])) for operator in FUSED]
    return ", ".join(sorted(routers)), *([""] * len(on_gpu) if target.backend == "cpu" else on_gpu)


def most_fused_rows(rows: list[capability.Row]) -> int:
    """No shape gets past the first row that stands for two steps."""
    fused = itertools.takewhile(lambda row: row.kernel != "apart", rows)
    return max((row.most_rows or 0 for row in fused), default=0)


def matrix() -> str:
    alike: dict[tuple[str, ...], list[str]] = {}
    for evidence, archs in tomllib.loads((settings.CONFIGS / "targets.toml").read_text(encoding="utf-8")).items():
        for arch in archs:
            alike.setdefault((EVIDENCE[evidence], *cells(arch)), []).append(arch)
    lines = [COLUMNS, ["---"] * len(COLUMNS), *([", ".join(archs), *rest] for rest, archs in alike.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    print(matrix())
