"""The JSON of `bench` and `check`, and the shapes that `bench` picks."""

from xml.etree import ElementTree

import pytest
import torch
from released_support import DATA, assert_keeps, cli, json_of, pinned
from safetensors.torch import save_file

BENCH, REPORTS = pinned("bench"), pinned("reports")
CHECKED = pinned("commands")["check"]["ops"]


def bench(*arguments):
    return json_of(*arguments, "--quick", "--device", "cpu")


@pytest.mark.parametrize("flags", BENCH["results"])
def test_a_result(flags):
    assert_keeps(bench(f"bench {flags}"), REPORTS["bench"] | {"results": BENCH["results"][flags]})


@pytest.mark.parametrize(
    "flags", [*BENCH["shapes"], *(pytest.param(flags, marks=pytest.mark.slow) for flags in BENCH["costly shapes"])]
)
def test_the_shapes_that_flags_leave_open(flags):
    assert_keeps(bench(f"bench {flags}")["results"], (BENCH["shapes"] | BENCH["costly shapes"])[flags])


def test_a_run_without_quick_times_the_build():
    results = json_of("bench --op moe_align --num-tokens 1 --device cpu")["results"]
    assert_keeps(results, [{"build_seconds": "<float>", "module_bytes": "<int>"}])


def test_real_logits_give_the_default_shape(tmp_path):
    file = tmp_path / "logits.safetensors"
    save_file({"router_logits": torch.rand(2, 3, 8), "vocab_logits": torch.rand(3, 100)}, file)
    routed = {"op": "topk_softmax", "dtype": "fp32", "num_experts": 8, "num_tokens": 3, "mismatch": None}
    assert_keeps(bench("bench --topk 2 --logits", file)["results"], [routed])
    picked = {"op": "topk", "dtype": "fp32", "batch": 3, "vocab": 100, "topk": 5, "mismatch": None}
    assert_keeps(bench("bench --op topk --topk 5 --logits", file)["results"], [picked])


def test_a_run_that_the_release_saved_is_shown_and_drawn(tmp_path):
    done = cli("bench --from", DATA / "saved_run.json", "--chart", tmp_path / "run.svg")
    assert done.returncode == 0, done.stderr
    drawn = "".join(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())
    for text in (done.stdout, drawn):
        assert "mixtral" in text
        assert pinned("saved_run")["device"] in text


def test_the_report_of_check():
    assert_keeps(json_of("check --op moe_align --device cpu"), REPORTS["check"])


@pytest.mark.slow
def test_check_passes_for_each_operator():
    report = json_of("check --device cpu --no-timing --op", ",".join(CHECKED))
    assert {case["op"] for case in report["checks"]} == set(CHECKED)
    assert_keeps(report, {"passed": True, "timings": []})
