"""The floor, the chart and the Markdown of `aiter-lite bench`. The times here are made up."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs_gpu

import aiter_lite
from aiter_lite import cli
from aiter_lite.cli import bench_report
from aiter_lite.harness import chart, floor, measure, timing
from harness.test_bench import SMALL, bench_json, error_of
from harness.test_bench_models import align_case
from harness.test_bench_vocab import chosen  # noqa: F401 (a fixture)

CPU = torch.device("cpu")
FACTS = {"device": "A <card> & co", "arch": "sm_90", "torch": "2.11", "aiter_lite": "0.1", "command": "bench --quick"}


def record(model, tokens, ours, mismatch=None, **others):
    times = {"aiter_lite": ours, "torch": 20.0} | others
    shape = {"model": model, "op": "route", "num_tokens": tokens}
    return shape | {"mismatch": mismatch, "device_us": times, "floor": {"us": 0.5, "cached": tokens > 1}}


RUN = FACTS | {
    "results": [
        record("wins", 1, 1.0, vllm=5.0, vllm_grouped=3.0, sglang=4.0),
        record("wins", 64, 2.0, sglang=4.0, two_calls=3.0, gemm=1.0),
        record("loses", 1, 4.0, sglang=2.0),
        record("loses", 64, 25.0, sglang=50.0),
        record("alone", 1, 2.0),
        record("alone", 64, 2.0, "ids differ"),
    ]
}


def texts(svg, **attributes):
    found = ElementTree.fromstring(svg).iterfind(".//{*}text")
    return [text.text or "" for text in found if attributes.items() <= text.attrib.items()]


@pytest.fixture
def saved(tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(RUN))
    return path


@pytest.mark.parametrize(
    ("moved", "cycled", "us", "cached"), [(1000, 8000, 0.5, False), (8e6, 5e7, 2.0, True), (8e6, 6e7, 2.0, False)]
)
def test_the_floor_is_the_longer_of_a_launch_and_a_copy(monkeypatch, moved, cycled, us, cached):
    monkeypatch.setattr(floor, "launch_us", lambda device: 0.5)
    monkeypatch.setattr(floor, "copy_gb_per_s", lambda device: 4000.0)
    monkeypatch.setattr(timing, "cache_bytes", lambda device: 5e7)
    found = floor.of(moved, cycled, CPU)
    assert (found["us"], found["cached"]) == (us, cached)
    text = bench_report.as_text(
        [measure.Result(align_case(8, 2, 4, 3), None, {"aiter_lite": 4, "torch": 8}, floor=found)], CPU
    )
    assert f" {us:.2f}{'*' * cached}     ok" in text
    assert "(0.50 us)" in text
    assert ("fit in the GPU's cache" in text) == cached


def test_the_launch_reads_nothing_and_writes_one_value(monkeypatch, device):
    monkeypatch.setattr(aiter_lite, "moe_sum", lambda x, out, real=aiter_lite.moe_sum: (real(x, out), out))
    monkeypatch.setattr(timing, "device_us", lambda call, inputs: (inputs[0].numel(), call(inputs[0])[1].tolist()))
    assert floor.launch_us.__wrapped__(device) == (0, [[0.0]])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model qwen3 --num-tokens 3", 3 * (128 * 2 + 8 * 8)),
        ("--model deepseek-v3 --num-tokens 3", 3 * (256 * 4 + 8 * 8) + 256 * 4),
        ("--op topk_softmax --topk 2 --num-tokens 3", 3 * (128 * 2 + 2 * 12)),
        ("--op hash_routing --num-tokens 3", 3 * (4 + 6 * (4 + 4 + 8))),
        ("--op moe_align --num-experts 8 --topk 2 --block-size 4 --num-tokens 3", 4 * (6 + 32 + 8 + 1)),
        ("--op route_and_align --num-experts 8 --topk 2 --block-size 4 --num-tokens 3", 3 * (16 + 16) + 4 * 41),
        ("--op gate --num-experts 128 --num-tokens 3", (3 + 128) * 2048 * 2 + 3 * 8 * 8),
        ("--op topk --batch 3 --vocab 100 --topk 5", 3 * (400 + 5 * 12)),
        ("--op sample --batch 3 --vocab 100 --topk 5", 3 * (400 + 12)),
        ("--op mask_logits --batch 3 --vocab 100 --topk 5", 3 * 800),
    ],
)
def test_inputs_and_outputs_count_once(request, flags, expected):
    (case,) = request.getfixturevalue("chosen")(*flags.split())
    assert case.bytes_moved(case.inputs(), case.outputs()) == expected


@needs_gpu
def test_a_gpu_has_a_floor(capsys):
    (result,) = bench_json(capsys, "--op", "moe_sum", "--num-tokens", 64, "--quick")
    found = result["floor"]
    assert found["us"] == max(found["launch_us"], 64 * 9 * 7168 * 2 / found["copy_gb_per_s"] / 1e3)


def test_the_chart_shows_losses_as_losses():
    svg = chart.as_svg(RUN)
    assert texts(svg, fill=chart.LOSS) == ["0.50x", "(0.80x)", "wrong"]
    assert {"3.00x", "2.00x", "(10x)", "T=64", "loses", "floor", "bench --quick"} < set(texts(svg))
    assert "A <card> & co (sm_90); torch 2.11; aiter_lite 0.1" in texts(svg)
    assert "flashinfer" not in texts(svg)


TIMES = st.floats(0.1, 1e7)


@given(st.dictionaries(st.tuples(st.sampled_from("abc"), st.integers(1, 9)), st.tuples(TIMES, TIMES), min_size=1))
def test_every_time_is_drawn_on_its_axis(cases):
    results = [record(*shape, ours, vllm=peer) for shape, (ours, peer) in cases.items()]
    svg = chart.as_svg(FACTS | {"results": results})
    marks = ElementTree.fromstring(svg).findall("{*}g/{*}use")
    assert len(marks) == 4 * len(cases)
    assert all(0 < float(mark.get("x")) < chart.AXIS for mark in marks)
    assert len(texts(svg, fill=chart.LOSS)) == sum(ours > min(peer, 20) for ours, peer in cases.values())


def test_a_saved_run_becomes_markdown(saved, capsys):
    assert cli.main(["bench", "--from", str(saved)]) == 0
    assert capsys.readouterr().out.splitlines()[2:7] == [
        "| route | T | aiter_lite | torch | vllm | sglang | two_calls | gemm | floor | over best peer |",
        "| --- | --: | --: | --: | --: | --: | --: | --: | --: | --: |",
        r"| wins | 1 / 64 | 1.00 / 2.00 | 20.00 / 20.00 | 3.00 / - | 4.00 / 4.00 | - / 3.00 | - / 1.00 | 0.50 / 0.50\* "
        "| 3.00 / 2.00 |",
        r"| loses | 1 / 64 | 4.00 / 25.00 | 20.00 / 20.00 | - / - | 2.00 / 50.00 | - / - | - / - | 0.50 / 0.50\* "
        "| **0.50** / 2.00 |",
        r"| alone | 1 / 64 | 2.00 / 2.00 MISMATCH | 20.00 / 20.00 | - / - | - / - | - / - | - / - | 0.50 / 0.50\* "
        "| - / - |",
    ]


def test_a_saved_run_redraws_the_same_chart(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["bench", *SMALL, "--device", "cpu", "--quick", "--json", "--chart", "a b.svg"]
    monkeypatch.setattr(sys, "argv", ["aiter-lite", *flags])
    assert cli.main() == 0
    Path("run.json").write_text(capsys.readouterr().out)
    assert cli.main(["bench", "--from", "run.json", "--chart", "again.svg"]) == 0
    svg = Path("again.svg").read_text()
    assert svg == Path("a b.svg").read_text()
    assert "--chart 'a b.svg'" in " ".join(texts(svg))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a b.svg", "again.svg", "run.json"]


def test_the_versions_of_the_peers_that_ran_are_kept(monkeypatch):
    package = lambda name: [SimpleNamespace(name=name, version="1.2")]  # noqa: E731
    monkeypatch.setattr(bench_report.importlib.metadata, "distributions", package)
    result = measure.Result(align_case(8, 2, 4, 3), None, {"aiter_lite": 4, "torch": 8, "sglang_small": 6})
    assert bench_report.header(bench_report.as_run([result], CPU, "")).endswith("; sglang 1.2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/a.svg", "be in a folder that exists"),
        ("run.json/a.svg", "be in a folder that exists"),
        ("run.json", "must end in .svg"),
    ],
)
def test_a_charts_name_and_folder_are_checked_before_measuring(saved, monkeypatch, name, message):
    monkeypatch.delattr(measure, "check_and_time")
    assert message in error_of("--chart", saved.parent / name)


@pytest.mark.parametrize(
    ("name", "cause"), [("folder.svg", "Is a directory"), ("a" * 300 + ".svg", "File name too long")]
)
def test_an_unwritable_chart_leaves_the_tables(tmp_path, capsys, name, cause):
    (tmp_path / "folder.svg").mkdir()
    assert cli.main(["bench", *SMALL, "--op", "topk_softmax", "--quick", "--chart", str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert "Device time" in printed.out
    assert f"cannot write {tmp_path / name}: {cause}" in printed.err


def test_a_full_disk_leaves_the_old_chart(saved, capsys, monkeypatch):
    def half(path, text, **_):
        path.write_bytes(text[:9].encode())
        raise OSError(28, "No space left on device")

    (old := saved.with_suffix(".svg")).write_text("old")
    monkeypatch.setattr(Path, "write_text", half)
    assert cli.main(["bench", "--from", str(saved), "--chart", str(old)]) == 1
    assert "No space left" in capsys.readouterr().err
    assert (old.read_text(), sorted(saved.parent.iterdir())) == ("old", [saved, old])


@pytest.mark.parametrize(
    "content", ["", "[1]", "{}", json.dumps(FACTS | {"results": []}), json.dumps(RUN).replace("25.0", "0")]
)
def test_what_is_not_a_run_is_refused(saved, content):
    saved.write_text(content)
    assert f"cannot read {saved} as the output of --json" in error_of("--from", saved)


@pytest.mark.parametrize("flag", ["--json", "--model=all", "--no-renormalize"])
def test_a_saved_run_takes_no_other_flags(saved, flag):
    assert "goes only with --chart" in error_of("--from", saved, flag)
