"""A shape sweep of `moe_sum`: python op_tests/test_moe_sum.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep


@pytest.mark.sweep
def test_the_sweep_runs_as_a_script(device, tmp_path):
    forms = ["--weights", "--positions", "--addend"]
    text = output_of(
        start_python(__file__, "--hidden-size", "9,64", "--num-tokens", 3, *forms, "--device", device, cwd=tmp_path)
    )
    assert [line.split()[0] for line in text.splitlines() if line.endswith(" ok")] == ["moe_sum"] * 2
    assert "share of copy" in text


if __name__ == "__main__":
    raise SystemExit(sweep(["moe_sum"]))
