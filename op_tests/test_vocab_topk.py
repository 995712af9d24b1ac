"""A shape sweep of the vocabulary operators: python op_tests/test_vocab_topk.py --help"""

import pytest
from support import output_of, start_python

from aiter_lite.cli import sweep


@pytest.mark.sweep
def test_the_sweep_runs_as_a_script(device, tmp_path):
    flags = ["--batch", "1,3", "--vocab", "1000", "--topk", "0,5", "--dtype", "bf16", "--device", device]
    lines = output_of(start_python(__file__, *flags, cwd=tmp_path)).splitlines()
    assert " ".join(lines[3].split()[:10]) == "op dtype batch vocab topk top_p per_row aiter_lite torch uplift"
    assert [line.split()[0] for line in lines[4:]] == ["topk"] * 2 + ["sample"] * 4 + ["mask_logits"] * 4
    assert all(line.endswith(" ok") for line in lines[4:])


if __name__ == "__main__":
    raise SystemExit(sweep(["topk", "sample", "mask_logits"]))
