"""A shape sweep of the operators that a step calls beside `sample`: python op_tests/test_vocab_step.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep


@pytest.mark.sweep
def test_the_sweep_runs_as_a_script(device, tmp_path):
    flags = ["--batch", "1,3", "--vocab", "1000", "--topk", "0,5", "--dtype", "fp32", "--device", device]
    lines = output_of(start_python(__file__, *flags, cwd=tmp_path)).splitlines()
    assert lines[3].split()[:4] == ["op", "dtype", "batch", "vocab"]
    assert {"topk", "top_p", "per_row", "logprobs", "drafts", "aiter_lite", "torch"} < set(lines[3].split())
    assert [line.split()[0] for line in lines[4:]] == ["sampling_probs"] * 4 + ["token_logprobs"] * 2 + ["verify"] * 4
    assert all(line.endswith(" ok") for line in lines[4:])


if __name__ == "__main__":
    raise SystemExit(sweep(["sampling_probs", "token_logprobs", "verify"]))
