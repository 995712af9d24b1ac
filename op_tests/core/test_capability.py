import itertools
from dataclasses import replace

import pytest
import torch

from aiter_lite.core import capability, tuned
from aiter_lite.core.capability import Row
from aiter_lite.core.target import Target, cpu_archs, target_named
from aiter_lite.ops.experts.declaration import AlignKey, SumKey
from aiter_lite.ops.fused.declaration import GateKey, RouteAndAlignKey
from aiter_lite.ops.routing.declaration import ROUTE, RouteKey
from aiter_lite.ops.sampling.declaration import TopkKey

HOPPER = Target("cuda", "sm_90")


@pytest.mark.parametrize("arch", ["sm_90", "sm_75", "gfx942", "gfx1100", cpu_archs()[-1]])
def test_every_shape_gets_one_kind_of_kernel_that_can_hold_it(arch, monkeypatch):
    monkeypatch.setattr(tuned, "files", list)
    target = target_named(arch)
    used = []
    sizes = [*range(1, 40), *(edge + more for edge in range(64, 1025, 32) for more in (0, 1)), 65536]
    steps = [{}, {"bias": torch.float32}, {"hashed": True}, *({"num_groups": n} for n in (2, 3, 8, 9, 32, 33))]
    ks = [1, 2, 3, 4, 5, 8, 10, 11, 16, 17, 24, 25, 32, 33, 64, 65]
    for dtype, size, k, step in itertools.product([torch.float32, torch.bfloat16], sizes, ks, steps):
        groups = step.get("num_groups", 1)
        routing = RouteKey(dtype, size * groups, k, "softmax", **step)
        rows = routing.variants(target)
        kernels = {row.kernel for row in rows}
        assert len(kernels) == 1 or kernels <= {"teams", "sieve", "spread"}
        for row in filter(lambda row: row.kernel == "spread", rows):
            assert size * groups <= row.threads
            assert groups == 1 or size == target.wave_size
        assert "general" not in kernels or size * groups > (1024 if groups == 1 else 512) or k > 64 or groups > 32
        for row in filter(lambda row: row.lanes, rows):
            assert size <= 32 * (row.lanes >> (groups - 1).bit_length())
            assert row.threads % target.wave_size == 0
            assert row.lanes <= target.wave_size
            assert (row.kernel == "hash") == ("hashed" in step)
            assert k <= 2 * row.lanes if row.kernel == "sieve" else groups == 1
        if size % 32 < 2 and "general" not in kernels and target.backend != "cpu":
            assert {row.choice(target) for row in rows} <= set(ROUTE.tunables.choices(routing.query(), target))
        used += [row for row in rows if row not in used]
    assert len(used) == sum(row.serves(target) for row in capability.table(ROUTE))


@pytest.mark.parametrize("arch", ["sm_90", "sm_75", "gfx942", "gfx1100"])
def test_the_other_operators_rows_are_among_their_choices(arch):
    target, aligners = target_named(arch), [AlignKey(experts) for experts in (1, 256, 257)]
    for shape in [*aligners, SumKey(torch.float16), TopkKey(torch.float32)]:
        assert {row.choice(target) for row in shape.variants(target)} <= set(
            shape.operator.tunables.choices(shape.query(), target)
        )


@pytest.mark.parametrize("arch", ["sm_90", "sm_80", "sm_75", "gfx942", "gfx1100"])
def test_the_fused_rows_are_ones_that_their_kernels_can_run(arch, monkeypatch):
    monkeypatch.setattr(tuned, "files", list)
    target, dtypes = target_named(arch), [torch.float32, torch.bfloat16]
    for dtype, size, k, groups in itertools.product(dtypes, [1, 32, 33, 1024, 1025], [1, 24, 25, 64, 65], [1, 32, 33]):
        routing = RouteKey(dtype, size * groups, k, "softmax", num_groups=groups)
        gates, aligners = GateKey.around(routing, dtype, dtype), RouteAndAlignKey.around(routing)
        for shape in (gates, aligners):
            rows = shape.variants(target)
            # The launcher sizes the gate's grid by its first row, and its kernel is built for one block size.
            assert len({(row.kernel, row.lanes, shape == gates and row.threads) for row in rows}) <= 1
            assert not rows or routing.variants(target)[0].kernel != "general"
        rows = aligners.variants(target)
        for row in rows:
            teams = max(other.threads for other in rows) // 2 // row.lanes
            assert row.most_rows <= row.cluster * row.threads // 2 // row.lanes  # half of each block routes
            # The kernel has no code for clusters if its largest block could hold every token.
            assert row.cluster == 1 or rows[-1].most_rows > teams


def test_only_the_samplers_rows_may_have_clusters_of_16(monkeypatch):
    table, router = capability.table, RouteKey(torch.float32, 8, 2)
    monkeypatch.setattr(capability, "table", lambda operator: [replace(row, cluster=16) for row in table(operator)])
    for shape in (router, RouteAndAlignKey.around(router), AlignKey(8), SumKey(torch.float16)):
        with pytest.raises(ValueError, match=f"of {shape.operator.table} takes no cluster of 16"):
            capability.listed(shape, HOPPER)
    assert {row.choice(HOPPER).cluster for row in capability.listed(TopkKey(torch.float32), HOPPER)} == {16}


def test_the_first_match_wins_for_each_row_count(monkeypatch):
    rows = [
        Row("cpu", "other backend"),
        Row("cuda", "other arch", archs=["sm_80"]),
        Row("cuda", "other dtype", when={"dtype": [torch.float16]}),
        Row("cuda", "other score", when={"score": ["sigmoid"]}),
        Row("cuda", "few", when={"num_experts": [8, 8]}, most_rows=64),
        Row("cuda", "shadowed", most_rows=32),
        Row("cuda", "any", when={"k": [1, 2]}),
    ]
    monkeypatch.setattr(capability, "table", lambda operator: rows)
    assert [row.kernel for row in capability.listed(RouteKey(torch.float32, 8, 2), HOPPER)] == ["few", "any"]
    with pytest.raises(ValueError, match="no route kernel for softmax-float32-e8-k3 on sm_90"):
        capability.listed(RouteKey(torch.float32, 8, 3), HOPPER)
