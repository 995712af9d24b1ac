"""The real launcher against a stand-in driver with two devices. Each call is made on a new thread."""

from dataclasses import replace

import pytest
import torch
from launcher_support import STAND_IN, both_sides_of_each_threshold, numbers_in, printed_by_calls, shared_library
from support import needs_cupy

from aiter_lite.core import capability
from aiter_lite.core.target import Target
from aiter_lite.ops.routing.declaration import RouteKey
from aiter_lite.ops.sampling.declaration import SampleKey, VerifyKey

pytestmark = needs_cupy
ROUTING, SAMPLING = RouteKey(torch.float32, 128, 8, "softmax"), SampleKey(torch.float32)
EDITING = VerifyKey(torch.float32, edits=True)
LONG_ROW = 151936
MAX_DYNAMIC_SHARED_SIZE, NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14  # CUfunction_attribute


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    driver = shared_library(folder / "libcuda.so.1", STAND_IN / "libcuda.cpp", "-Wl,-soname,libcuda.so.1")

    def launch(*calls, module=ROUTING, arch="sm_90", **environment):
        return printed_by_calls(driver, module.spec(Target("cuda", arch)), calls, LD_LIBRARY_PATH=folder, **environment)

    return launch


def test_a_call_runs_on_its_tensors_device_and_restores_the_context(launch):
    calls = [{"device": device, "current": current} for device in (0, 1) for current in (None, 0, 1)]
    lines = launch(*calls)
    for call, launched, after in zip(calls, lines[::2], lines[1::2], strict=True):
        assert launched.endswith(f"device={call['device']} stream={70 + call['device']}")
        assert after == f"after: current={-1 if call['current'] is None else call['current']} retained=0"


def test_a_failed_launch_is_reported_and_restores_the_context(launch):
    assert launch({"device": 1, "current": 0}, FAIL_LAUNCH=1) == [
        "RuntimeError: cuLaunchKernelEx failed with CUDA error 719: the stand-in refused",
        "after: current=0 retained=0",
    ]


def test_tensors_on_two_gpus_launch_nothing(launch):
    error, _ = launch({"device": 0, "ids_device": 1})
    assert error.startswith("ValueError: {ids.name} must be on the device of {logits.name}")


def test_no_rows_launch_nothing(launch):
    assert launch({"device": 0, "tokens": 0}) == ["after: current=-1 retained=0"]


@pytest.mark.parametrize(("arch", "pdl"), [("sm_90", 1), ("sm_75", 0)])
def test_the_row_count_picks_the_tables_kernel(launch, arch, pdl):
    rows = RouteKey(torch.float32, 128, 8).variants(Target("cuda", arch))
    sides = both_sides_of_each_threshold(rows)
    assert len({row.lanes for _, row in sides}) > 1
    lines = launch(*({"device": 0, "tokens": tokens} for tokens, _ in sides), arch=arch)
    for (tokens, row), line in zip(sides, lines[::2], strict=True):
        blocks = -(-tokens * (row.lanes or row.threads) // row.threads)
        symbol = "teams_of_any_layout" if arch != "sm_90" and row.symbol == rows[0].symbol else row.symbol
        assert line.startswith(f"topk_{symbol} blocks={blocks} threads={row.threads} pdl={pdl} cluster=0 ")


@pytest.fixture
def clusters_of_16(monkeypatch):
    """The samplers' first row asks for them, whatever the table says."""
    first, *others = sample_rows("sm_90")
    monkeypatch.setattr(capability, "rows", lambda *_: [replace(first, cluster=16), *others])


@pytest.mark.usefixtures("clusters_of_16")
@pytest.mark.parametrize(("fitting", "cluster"), [(6, 4), (2, 2), (1, 1), (0, 1), (15, 8), (16, 16), (32, 16)])
def test_a_slice_of_a_gpu_gets_the_clusters_that_it_holds(launch, fitting, cluster):
    calls = [{"device": device, "tokens": 3, "vocab": LONG_ROW} for device in (0, 1, 1, 0)]
    launches = map(numbers_in, launch(*calls, module=SAMPLING, SLICE_CLUSTER=fitting)[::2])
    whole, part = (3 * 16, 16), (3 * cluster, cluster if cluster > 1 else 0)
    assert [(each["blocks"], each["cluster"]) for each in launches] == [whole, part, part, whole]


@pytest.mark.usefixtures("clusters_of_16")
def test_a_driver_that_refuses_clusters_of_16_gets_those_of_8(launch):
    call = {"device": 0, "tokens": 3, "vocab": LONG_ROW}
    lines = launch(call, call, module=SAMPLING, REFUSE_ATTRIBUTE=NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    assert [(each["blocks"], each["cluster"]) for each in map(numbers_in, lines[::2])] == [(3 * 8, 8)] * 2


@pytest.mark.parametrize("vocab", [100, LONG_ROW], ids=["one block", "a cluster"])
def test_edits_get_their_shared_memory_on_each_device(launch, vocab):
    places = [(0, 0), (0, 0), (1, 0), (1, 1), (0, None)]
    calls = [
        {"device": device, "current": current, "tokens": 1, "vocab": vocab, "drafts": 2} for device, current in places
    ]
    lines = launch(*calls, module=EDITING)
    assert [line.split()[0] for line in lines] == ["vocab_verify", "vocab_end_requests", "after:"] * len(calls), lines
    for (device, _), rows, ending in zip(
        places, map(numbers_in, lines[::3]), map(numbers_in, lines[1::3]), strict=True
    ):
        assert rows["shared"] > 0
        assert rows["cluster"] == (sample_rows("sm_90")[0].cluster if vocab == LONG_ROW else 0)
        assert (ending["blocks"], ending["cluster"], ending["shared"]) == (1, 0, 0)
        assert rows["stream"] == ending["stream"] == 70 + device


def test_refused_shared_memory_is_reported_and_stops_only_the_edits(launch):
    call = {"device": 1, "current": 0, "vocab": LONG_ROW}
    assert launch(call | {"drafts": 2}, module=EDITING, REFUSE_ATTRIBUTE=MAX_DYNAMIC_SHARED_SIZE) == [
        "RuntimeError: cuKernelSetAttribute failed with CUDA error 1: the stand-in refused",
        "after: current=0 retained=0",
    ]
    plain, _ = launch(call, module=SAMPLING, REFUSE_ATTRIBUTE=MAX_DYNAMIC_SHARED_SIZE)
    assert numbers_in(plain)["shared"] == 0


def sample_launches(launch, arch, shapes):
    """The blocks, cluster size (0 if none is asked for) and pdl of the one launch for each (rows, vocab)."""
    calls = [{"device": 0, "tokens": rows, "vocab": vocab} for rows, vocab in shapes]
    lines = launch(*calls, module=SAMPLING, arch=arch)
    assert [line.split()[0] for line in lines] == ["vocab_sample", "after:"] * len(calls), lines
    return [(each["blocks"], each["cluster"], each["pdl"]) for each in map(numbers_in, lines[::2])]


def sample_rows(arch):
    return SampleKey(torch.float32).variants(Target("cuda", arch))


def test_the_row_count_picks_the_tables_cluster(launch):
    sides = both_sides_of_each_threshold(sample_rows("sm_90"))
    assert len({row.cluster for _, row in sides}) > 1
    assert sample_launches(launch, "sm_90", [(rows, LONG_ROW) for rows, _ in sides]) == [
        (rows * row.cluster, row.cluster if row.cluster > 1 else 0, int(row.pdl != "off")) for rows, row in sides
    ]


def test_short_rows_get_fewer_blocks(launch):
    launches = sample_launches(launch, "sm_90", [(1, LONG_ROW >> halvings) for halvings in range(12)])
    counts = [blocks for blocks, _, _ in launches]
    assert counts == sorted(counts, reverse=True)
    assert (counts[0], counts[-1]) == (sample_rows("sm_90")[0].cluster, 1)
    assert len(set(counts)) > 2
    assert [cluster for _, cluster, _ in launches] == [blocks if blocks > 1 else 0 for blocks in counts]


def test_an_arch_without_clusters_gives_each_row_one_block(launch):
    counts = [1, *(rows for rows, _ in both_sides_of_each_threshold(sample_rows("sm_80")))]
    assert sample_launches(launch, "sm_80", [(rows, LONG_ROW) for rows in counts]) == [(rows, 0, 0) for rows in counts]
