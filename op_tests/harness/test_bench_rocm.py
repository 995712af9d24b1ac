"""`aiter-lite bench` under a pretended ROCm build of torch, beside a pretended CUDA one."""

import argparse
import contextlib
from types import SimpleNamespace

import pytest
import torch

import aiter_lite
from aiter_lite import cli
from aiter_lite.cli import bench, bench_report, check
from aiter_lite.harness import measure, timing
from aiter_lite.ops.experts.cases import SumCase
from aiter_lite.ops.experts.declaration import SumKey
from harness.test_bench_models import align_case

GPU = torch.device("cuda")
RESULT = measure.Result(align_case(8, 2, 4, 3), None, {"aiter_lite": 4.0, "torch": 20.0, "vllm": 5.0})


def pretend(monkeypatch, amd, arch="gfx942:sramecc+:xnack-"):
    versions = {"hip": "7.2.1", "rocm": "7.2.0", "cuda": None} if amd else {"hip": None, "rocm": None, "cuda": "13.0"}
    for name, value in versions.items():
        monkeypatch.setattr(torch.version, name, value)
    card = SimpleNamespace(gcnArchName=arch, multi_processor_count=38, total_memory=24 * 2**30, L2_cache_size=2**22)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4 if amd else 0))


def reports():
    return bench_report.as_text([RESULT], GPU), bench_report.as_run([RESULT], GPU, "")


def test_amds_report_names_rocm_and_the_cards_size(monkeypatch):
    pretend(monkeypatch, amd=True)
    text, facts = reports()
    assert text.splitlines()[0] == (
        f"A card, 38 multiprocessors, 24 GiB (gfx942:sramecc+:xnack-); torch {torch.__version__}; "
        f"ROCm 7.2.0, HIP 7.2.1; aiter_lite {aiter_lite.__version__}"
    )
    assert (facts["arch"], facts["rocm"]) == ("gfx942", "7.2.0, HIP 7.2.1")
    assert "rocm" not in bench_report.environment(torch.device("cpu"))


def test_nvidias_report_has_none_of_that(monkeypatch):
    pretend(monkeypatch, amd=False)
    text, facts = reports()
    assert text.splitlines()[0] == f"A card (sm_90); torch {torch.__version__}; aiter_lite {aiter_lite.__version__}"
    assert list(facts) == ["device", "arch", "torch", "aiter_lite", "peer_versions", "command", "results"]


@pytest.mark.parametrize(("amd", "inputs", "length"), [(True, 1, 40), (False, 8, 40), (False, 36, 72), (False, 99, 99)])
def test_a_graph_holds_whole_rounds_and_its_stream_is_warmed(monkeypatch, amd, inputs, length):
    pretend(monkeypatch, amd)
    places, calls = [], []

    @contextlib.contextmanager
    def within(*place):
        places.append(place)
        yield
        places.pop()

    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None, elapsed_time=lambda end: 0.08)
    monkeypatch.setattr(timing, "_capture_stream", lambda device: "ours")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: within("eager", stream))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: within("captured", stream))
    assert timing._graph_us(lambda input: calls.append(places[-1]), [torch.zeros(1)] * inputs) == pytest.approx(
        80 / length
    )
    assert calls == [("eager", "ours")] + [("captured", "ours")] * length


@pytest.mark.parametrize(("amd", "size"), [(True, 2**28), (False, 2**22)])
def test_amds_last_cache_is_not_its_l2(monkeypatch, amd, size):
    pretend(monkeypatch, amd)
    assert timing.cache_bytes(GPU) == size


@pytest.mark.parametrize(("amd", "sets"), [(True, 8), (False, 3)])
def test_moe_sums_inputs_outgrow_amds_larger_cache(monkeypatch, amd, sets):
    pretend(monkeypatch, amd)
    monkeypatch.setattr(torch, "Generator", lambda device: SimpleNamespace(manual_seed=lambda seed: None))
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.empty(shape, device="meta"))
    assert len(SumCase("moe_sum", SumKey(torch.bfloat16), 1024, topk=8, hidden_size=7168).cycled(GPU)) == sets


@pytest.mark.parametrize("configure", [bench.configure, check.configure])
@pytest.mark.parametrize(("archs", "chosen"), [(["gfx1036", "gfx1100"], "cuda:1"), (["gfx1100", "gfx1036"], "cuda")])
def test_the_default_is_the_first_gpu_with_kernels(monkeypatch, configure, archs, chosen):
    pretend(monkeypatch, amd=True)
    cards = [SimpleNamespace(gcnArchName=arch) for arch in archs]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index or 0])
    configure(parser := argparse.ArgumentParser())
    assert parser.parse_args([]).device == torch.device(chosen)
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--device", f"cuda:{archs.index('gfx1036')}"])


@pytest.mark.parametrize("command", ["bench", "check"])
@pytest.mark.parametrize(("name", "message"), [("cuda", "got gfx803"), ("hip:0", "torch calls AMD's GPUs cuda")])
def test_what_cannot_run_is_refused_with_the_cause(monkeypatch, capsys, command, name, message):
    pretend(monkeypatch, amd=True, arch="gfx803")
    with pytest.raises(SystemExit, match="2"):
        cli.main([command, "--device", name])
    assert message in capsys.readouterr().err
