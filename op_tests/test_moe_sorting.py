"""A shape sweep of `moe_sorting`: python op_tests/test_moe_sorting.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep


@pytest.mark.slow
def test_the_sweep_runs_as_a_script(device, tmp_path):
    text = output_of(
        start_python(__file__, "--block-size", "1,16", "--num-tokens", 3, "--device", device, cwd=tmp_path)
    )
    assert [line.split()[0] for line in text.splitlines() if line.endswith(" ok")] == ["moe_sorting"] * 2
    assert "share of copy" not in text


if __name__ == "__main__":
    raise SystemExit(sweep(["moe_sorting"]))
