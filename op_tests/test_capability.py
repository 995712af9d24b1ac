import itertools

import pytest

from aiter_lite import capability
from aiter_lite.capability import Row
from aiter_lite.target import Target

HOPPER = Target("cuda", "sm_90")


@pytest.mark.parametrize("target", [HOPPER, Target("cuda", "sm_75"), Target("cpu", "x86-64-v3")], ids=str)
def test_every_shape_gets_one_kind_of_kernel_that_can_hold_it(target):
    used = []
    shapes = itertools.product(
        ["float32", "bfloat16"], [*range(1, 1030), 65536], [1, 2, 3, 4, 5, 16, 17, 32, 33, 64, 65]
    )
    for dtype, experts, k in shapes:
        rows = capability.variants("module_topk", target, dtype, experts, k)
        (kernel,) = {row.kernel for row in rows}
        assert kernel != "general" or experts > 1024 or k > 64
        assert kernel != "teams" or all(experts <= 32 * row.lanes and row.threads % 32 == 0 for row in rows)
        used += [row for row in rows if row not in used]
    assert len(used) == sum(row.backend == target.backend for row in capability.table()["module_topk"])


def test_the_first_match_wins_for_each_row_count(monkeypatch):
    rows = [
        Row("cpu", "other backend"),
        Row("cuda", "other arch", archs=["sm_80"]),
        Row("cuda", "other dtype", dtypes=["float16"]),
        Row("cuda", "few", experts=[8, 8], most_rows=64),
        Row("cuda", "shadowed", most_rows=32),
        Row("cuda", "any", k=[1, 2]),
    ]
    monkeypatch.setattr(capability, "table", lambda: {"module": rows})
    assert [row.kernel for row in capability.variants("module", HOPPER, "float32", 8, 2)] == ["few", "any"]
    with pytest.raises(ValueError, match="no module kernel for float32, E=8, k=3 on sm_90"):
        capability.variants("module", HOPPER, "float32", 8, 3)
