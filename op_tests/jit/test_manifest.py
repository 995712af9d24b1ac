"""Recording the modules that a run uses, and prebuilding from that."""

import json

import pytest
import torch
from cache_support import CALL, CPU, NO_LOCKS, SPEC, SUM_SPEC, chosen, command, entries, error_of, meeting, refusal
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, ROOT, fork_python, output_of, randn, refuses, start_python

from aiter_lite import BuildError, gate, jit, route, route_and_align, sample, verify
from aiter_lite.core import dispatch, registry
from aiter_lite.core.target import Target
from aiter_lite.jit import manifest
from aiter_lite.jit.cache import entry_name
from aiter_lite.ops.routing.declaration import SCORES, RouteKey
from aiter_lite.ops.sampling.declaration import SampleKey

LINE = {"format": 1, "arch": "sm_90", "op": "route", "dtype": "bf16", "num_experts": 8, "topk": 2}


@pytest.fixture
def file(cache, tmp_path):
    return tmp_path / "used.jsonl"


def test_record_prebuild_and_serve_frozen(cache, tmp_path):
    script = f"{CALL}; print(aiter_lite.moe_align(torch.tensor([[1, 0]]), 2, 1)[0].tolist())"
    file, shipped = tmp_path / "new folder" / "used.jsonl", tmp_path / "shipped"
    recorded = output_of(fork_python("-c", script, AITER_LITE_RECORD=file))
    assert [json.loads(line) for line in file.read_text().splitlines()] == [
        {**LINE, "arch": CPU.arch, "dtype": "fp32", "num_experts": 4, "score": "softmax", "renormalize": False},
        {"format": 1, "arch": CPU.arch, "op": "moe_align", "num_experts": 2},
    ]
    assert command("prebuild --manifest", file, "--cache", shipped).code == 0
    assert [path.name for path in entries(shipped)] == [path.name for path in entries(cache)]
    before, frozen = file.read_bytes(), {"AITER_LITE_CACHE": shipped, "AITER_LITE_NO_JIT": 1, "CXX": "none"}
    assert output_of(fork_python("-c", script, AITER_LITE_RECORD=file, **frozen)) == recorded == "[1, 3]\n[1, 0]\n"
    assert file.read_bytes() == before


def call_fused(device):
    hidden, weight = randn(3, 16, dtype=torch.bfloat16, device=device), randn(8, 16, device=device, seed=1)
    *routing, logits = gate(hidden, weight, 2, return_logits=True, logits_dtype=torch.bfloat16)
    return [*routing, *route_and_align(logits, 2, 4)]


def test_fused_operators_are_recorded_with_their_steps(file, monkeypatch):
    loaded = []
    monkeypatch.setattr(dispatch, "target_for", lambda *_: Target("cuda", "sm_90"))
    monkeypatch.setattr(jit.cache, "_load", lambda spec: loaded.append(entry_name(spec)))
    monkeypatch.setattr(jit.cache.BACKENDS["cuda"], "bind", lambda _: lambda *_: True)
    monkeypatch.setenv("AITER_LITE_RECORD", str(file))
    call_fused("cpu")
    router = LINE | {"score": "softmax", "renormalize": False}
    assert [json.loads(line) for line in file.read_text().splitlines()] == [
        router,
        router | {"op": "gate", "weight_dtype": "fp32", "logits_dtype": "bf16"},
        {"format": 1, "arch": "sm_90", "op": "moe_align", "num_experts": 8},
        router | {"op": "route_and_align"},
    ]
    assert {module["name"] for module in command("explain --json --manifest", file).json["modules"]} == set(loaded)


def test_a_recording_on_a_cpu_holds_the_fused_operators_for_a_gpu(file, monkeypatch):
    monkeypatch.setattr(jit.cache, "_load", lambda spec: lambda *_: None)
    monkeypatch.setenv("AITER_LITE_RECORD", str(file))
    call_fused("cpu")
    for arch, fused in [("sm_90", ["gate", "route_and_align"]), (CPU.arch, [])]:
        names = [each["name"] for each in command(f"explain --json --arch {arch} --manifest", file).json["modules"]]
        assert sorted(name.split("-")[1] for name in names if name.startswith("module_fused")) == fused


def test_a_recording_on_a_device_without_kernels_holds_its_calls(file, monkeypatch):
    monkeypatch.setenv("AITER_LITE_RECORD", str(file))
    monkeypatch.setattr(dispatch, "_warn_once", lambda _: None)
    dispatch.load(SampleKey(torch.float16), torch.device("xpu"), "logits")
    assert json.loads(file.read_text()) == {"format": 1, "arch": CPU.arch, "op": "sample", "dtype": "fp16"}


def test_the_samplers_step_is_recorded_listed_and_served_frozen(file, cache, monkeypatch):
    logits, allowed = torch.tensor([[[0.0, 3, 1], [2, 0, 1]]]), torch.tensor([[0b101]], dtype=torch.int32)

    def step():
        tokens, _ = sample(logits[:, 0], temperature=0, bitmask=allowed)
        verified, _ = verify(logits, torch.tensor([[1]]), temperature=0)
        return tokens.tolist(), verified.tolist()

    monkeypatch.setenv("AITER_LITE_RECORD", str(file))
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    with pytest.raises(BuildError, match="--op sample --dtype fp32 --edits"):
        step()
    assert command(f"prebuild --op verify --dtype fp32 --arch {CPU.arch} --manifest", file).code == 0
    assert step() == ([2], [[1, 0]])
    recorded = [{"op": "sample", "dtype": "fp32", "edits": True}, {"op": "verify", "dtype": "fp32"}]
    assert [line.options for line in manifest.read(file)] == recorded
    listed = sorted(command("list --json").json["modules"], key=lambda module: module["path"])
    assert [(module["status"], module["options"]) for module in listed] == [("ok", each) for each in recorded]


@pytest.mark.slow
def test_fused_operators_are_served_frozen_from_their_manifest(file, tmp_path, monkeypatch, device):
    monkeypatch.setenv("AITER_LITE_RECORD", str(file))
    expected = call_fused(device)
    done = command("prebuild --json --manifest", file, "--cache", tmp_path / "shipped")
    assert done.json["built"] == (4 if device.type == "cuda" else 2)  # a CPU has only the steps
    monkeypatch.setenv("AITER_LITE_CACHE", str(tmp_path / "shipped"))
    monkeypatch.setenv("AITER_LITE_NO_JIT", "1")
    monkeypatch.setattr(dispatch, "loaded", {})
    torch.testing.assert_close(call_fused(device), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("prelude", ["", NO_LOCKS], ids=["locks", "refused locks"])
def test_ranks_that_record_at_once_lose_nothing(file, tmp_path, prelude):
    """Frozen, so that nothing is built: a miss is recorded too."""
    script = f"""{meeting(tmp_path / "ready", 3)}{prelude}
import contextlib, sys, torch
for experts in range(int(sys.argv[1]), int(sys.argv[1]) + 60):
    with contextlib.suppress(aiter_lite.BuildError):
        aiter_lite.route(torch.ones(experts), 1)
"""
    ranks = [fork_python("-c", script, first, AITER_LITE_RECORD=file, AITER_LITE_NO_JIT=1) for first in (1, 1, 41)]
    for rank in ranks:
        output_of(rank)
    counts = [line.options["num_experts"] for line in manifest.read(file)]
    assert sorted(set(counts) if prelude else counts) == list(range(1, 101))


def test_format_1_stays_readable(cache):
    """Manifests like this one are in users' hands. Change the reader, never the file."""
    done = command("explain --json --manifest", ROOT / "op_tests/data/manifest-1.jsonl")
    fp32, fp16, bf16 = DTYPES
    routers = [
        RouteKey(bf16, 128, 8, "softmax", True),
        RouteKey(fp32, 256, 8, "sigmoid", True, fp32, num_groups=8, topk_groups=4, counted=True),
        RouteKey(fp16, 60, 4, "softmax", False, num_shared=1),
        RouteKey(fp32, 256, 6, "sqrtsoftplus", True, None, 2, capped=True, hashed=True, dialect="route"),
        RouteKey(bf16, 160, 8, "sigmoid", True, bf16, 1, dialect="sglang"),
    ]
    names = [module["name"] for module in done.json["modules"]]
    assert names[:5] == [entry_name(router.spec(Target("cuda", "sm_90"))) for router in routers]
    assert [name[:-21] for name in names[5:]] == [
        "module_align-moe_align-sm_90",
        "module_align-moe_sum-bfloat16-sm_90",
        "module_sample-topk-float16-sm_80",
        "module_sample-sample-float32-sm_80",
        "module_sample-mask_logits-float32-sm_100",
    ]


@st.composite
def routers(draw):
    groups, size = draw(st.sampled_from([1, 1, 2, 3, 8])), draw(st.sampled_from([1, 2, 16, 500]))
    dialect, score = draw(st.sampled_from(["aiter", "route", "sglang"])), draw(st.sampled_from(SCORES))
    kept, dtypes = draw(st.integers(1, groups)), st.sampled_from(DTYPES)
    plain = (draw(dtypes), groups * size, draw(st.integers(1, kept * size)), score, draw(st.booleans()))
    steps = {
        "num_shared": 0 if dialect == "aiter" and groups > 1 else draw(st.integers(0, 2)),
        "capped": (dialect == "route" or (dialect, score) == ("sglang", "softmax")) and draw(st.booleans()),
        "hashed": dialect == "route" and draw(st.booleans()),
        "counted": dialect != "aiter" and draw(st.booleans()),
    }
    router = RouteKey(*plain, draw(st.none() | dtypes), num_groups=groups, topk_groups=kept, dialect=dialect, **steps)
    return router.without_idle_groups()


@given(routers(), st.sampled_from([CPU, Target("cuda", "sm_90")]))
def test_a_routers_options_lead_back_to_its_module(router, target):
    again = registry.parse(json.loads(json.dumps(router.options())))
    assert entry_name(again.spec(target)) == entry_name(router.spec(target))


@pytest.mark.parametrize("text", ["\ufeff{0}\r\n{1}\r\n", "\n {0} \n\n{1}\n{0}"], ids=["Windows", "edited"])
def test_a_manifest_as_editors_save_it(file, text):
    file.write_bytes(text.format(json.dumps(LINE), json.dumps(LINE | {"topk": 3})).encode())
    manifest.append(file, SUM_SPEC)
    assert [options.get("topk") for options in chosen("--manifest", file)] == [2, 3, None]


def test_arch_replaces_the_recorded_ones(file):
    file.write_text(f"{json.dumps(LINE)}\n{json.dumps(LINE | {'arch': 'a machine of another kind'})}")
    done = command("prebuild --check --json --arch sm_80,sm_100 --manifest", file)
    assert [module["arch"] for module in done.json["modules"]] == ["sm_80", "sm_100"]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"format": 1, "arch', "not valid JSON (Unterminated string"),
        ("[]", "not a JSON object"),
        ("[" * 100_000, "not valid JSON"),
        ({"format": 2}, "format 2 needs a newer aiter-lite"),
        ({"format": True}, "not a line of a manifest"),
        ({"arch": "sm_90; reboot"}, "arch must be a GPU's"),
        ({"op": None}, 'it has no "op"'),
        ({"op": ["route"]}, '"op" must be'),
        ({"score": "softmax; }"}, '"score" must be'),
        ({"dtype": "fp8"}, "\"dtype\" must be fp32, fp16 or bf16, got 'fp8'"),
        ({"num_experts": "8"}, '"num_experts" must be an integer, got str'),
        ({"topk": 9}, '"topk" must be from 1 to 8'),
        ({"num_groups": 3, "topk_groups": 1}, '"num_groups" must divide the 8 experts'),
        ({"renormalize": "both"}, '"renormalize" must be 1, true, yes or on, or else 0'),
        ({"renorm": True}, 'route does not take "renorm"'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_line(file, cache, second, cause):
    file.write_text(f"{json.dumps(LINE)}\n{second if isinstance(second, str) else json.dumps(LINE | second)}\n")
    assert f"{file}: line 2: {cause}" in refusal("--manifest", file)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot be read (No such file"),
        (b"\n", "the manifest is empty"),
        (
            "{}".encode("utf-16"),
            "line 1: 'utf-8' codec can't decode byte 0xff in position 0: invalid start byte; a manifest is UTF-8",
        ),
    ],
)
def test_a_file_that_is_no_manifest(file, data, cause):
    if data:
        file.write_bytes(data)
    assert f"{file}: {cause}" in refusal("--manifest", file)


def test_recording_never_changes_another_file(file, monkeypatch):
    monkeypatch.setenv("AITER_LITE_RECORD", str(file))
    file.write_text('{"model_type": "mixtral"}')
    with refuses(BuildError, f"Cannot record to {file}: line 1: not a line of a manifest"):
        route(randn(4), 2)
    assert file.read_text() == '{"model_type": "mixtral"}'
    with refuses(BuildError, f"Cannot record to {file.parent}: not a regular file"):
        manifest.append(file.parent, SPEC)


def test_recording_drops_a_line_that_a_crash_cut_short(file):
    file.write_text(f"{json.dumps(LINE)}\n{json.dumps(LINE)[:40]}")
    manifest.append(file, SUM_SPEC)
    assert [line.options["op"] for line in manifest.read(file)] == ["route", "moe_sum"]


@pytest.mark.slow
def test_a_full_disk_leaves_no_half_line(file):
    manifest.append(file, SUM_SPEC)
    before = file.read_bytes()
    script = f"import aiter_lite, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); {CALL}"
    assert "no space left for a whole line" in error_of(start_python("-c", script, AITER_LITE_RECORD=file))
    assert file.read_bytes() == before
