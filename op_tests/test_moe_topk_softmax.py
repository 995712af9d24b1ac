"""A shape sweep of `topk_softmax`: python op_tests/test_moe_topk_softmax.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep


@pytest.mark.sweep
def test_the_sweep_runs_as_a_script(device, tmp_path):
    flags = ["--num-tokens", "1,70", "--num-experts", "8,128", "--topk", "2,9", "--dtype", "bf16", "--device", device]
    lines = output_of(start_python(__file__, *flags, cwd=tmp_path)).splitlines()
    assert lines[3].split()[4:9] == ["renorm", "tokens", "aiter_lite", "torch", "uplift"]
    shapes = [[experts, k, tokens] for experts, k in [("8", "2"), ("128", "2"), ("128", "9")] for tokens in ("1", "70")]
    assert [[line.split()[column] for column in (2, 3, 5)] for line in lines[4:]] == shapes
    assert all(line.endswith(" ok") for line in lines[4:])


if __name__ == "__main__":
    raise SystemExit(sweep(["topk_softmax"]))
