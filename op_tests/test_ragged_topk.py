"""A shape sweep of `ragged_topk`: python op_tests/test_ragged_topk.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep


@pytest.mark.sweep
def test_the_sweep_runs_as_a_script(device, tmp_path):
    shapes = ["--context", 3000, "--topk", 64, "--num-tokens", 9, "--lengths", "long,mixed", "--page-size", 64]
    text = output_of(start_python(__file__, *shapes, "--device", device, cwd=tmp_path))
    assert [line.split()[0] for line in text.splitlines() if line.endswith(" ok")] == ["ragged_topk"] * 2


if __name__ == "__main__":
    raise SystemExit(sweep(["ragged_topk"]))
