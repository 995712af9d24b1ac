"""A shape sweep of the model-specific routers: python op_tests/test_gate.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep

OPS = ["topk_gating", "grouped_topk", "biased_grouped_topk", "hash_routing"]


@pytest.mark.sweep
def test_the_sweep_runs_as_a_script(device, tmp_path):
    text = output_of(start_python(__file__, "--num-tokens", 3, "--device", device, cwd=tmp_path))
    assert [line.split()[0] for line in text.splitlines() if line.endswith(" ok")] == OPS
    assert "share of copy" not in text


if __name__ == "__main__":
    raise SystemExit(sweep(OPS))
