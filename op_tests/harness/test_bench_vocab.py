"""The vocabulary operators in `aiter-lite bench`, and their sweep. Nothing here asserts a speed."""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import needs_gpu, randn

import aiter_lite
from aiter_lite import cli
from aiter_lite.cli import bench_report, sweep
from aiter_lite.core import registry
from aiter_lite.harness import measure
from aiter_lite.ops.sampling import cases as vocab_cases
from aiter_lite.ops.sampling.reference import Distribution
from harness.test_bench import bench_json, error_of, no_cold_build  # noqa: F401 (a fixture)

SMALL = ["--batch", "3", "--vocab", "100", "--topk", "5"]


@pytest.fixture(autouse=True)
def no_flashinfer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)


@pytest.fixture
def chosen(monkeypatch):
    """The cases that `aiter-lite bench` would measure with some flags."""

    def chosen(*flags):
        cases = []

        def note(case, device, **_):
            cases.append(case)
            return measure.Result(case, None)

        monkeypatch.setattr(measure, "check_and_time", note)
        assert cli.main(["bench", "--json", *map(str, flags)]) == 0
        return cases

    return chosen


def vocab_case(op, dtype, batch, vocab, k, top_p=1.0, per_row=False):
    key = registry.key_of(op, {"dtype": dtype}, str)
    return vocab_cases.VocabCase(op, key, batch, vocab=vocab, topk=k, top_p=top_p, per_row=per_row)


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.float32), (["--dtype", "bf16"], torch.bfloat16)])
def test_the_standard_set(chosen, flags, dtype):
    assert Counter(chosen("--op", "topk,sample,mask_logits", *flags)) == Counter(
        vocab_case(op, dtype, batch, vocab, *options)
        for batch, vocab, k in [(1, 151936, 20), (15, 155136, 50), (120, 151936, 20)]
        for op, *options in [
            ("topk", k),
            ("sample", k, 0.9),
            ("sample", k, 0.9, True),
            ("sample", 0, 0.9),
            ("mask_logits", k, 0.9),
        ]
    )


@pytest.mark.parametrize(
    ("flags", "operators"),
    [
        ("", {"route", "sample"}),
        ("--num-tokens 1", {"topk_softmax", "topk_sigmoid"}),
        ("--topk 2 --dtype bf16", {"topk_softmax", "topk_sigmoid"}),
        ("--batch 1200", {"topk", "sample", "mask_logits"}),
        ("--vocab 10", {"topk", "sample", "mask_logits"}),
        ("--per-row", {"topk", "sample", "mask_logits"}),
        ("--vocab 10 --topk 0", {"sample", "mask_logits"}),
    ],
)
def test_the_flags_choose_the_operators(chosen, flags, operators):
    assert {case.built_for()["op"] for case in chosen(*flags.split())} == operators


def test_every_combination_that_fits_is_run_once(chosen):
    cases = chosen("--op", "topk,sample", "--batch", 2, "--vocab", "4,9", "--topk", "0,5", "--top-p=.5,1", "--per-row")
    samples = [("sample", vocab, k, p, True) for p in (0.5, 1.0) for vocab, k in [(4, 0), (9, 0), (9, 5)]]
    requests = [(case.op, case.vocab, case.topk, case.top_p, case.per_row) for case in cases]
    assert requests == [("topk", 9, 5, 1.0, False), *samples]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("topk", "topk fp32 3 100 5 - no: counting from row 2, indices differ in 1 rows"),
        ("sample", "sample fp32 3 100 5 0.9 no: counting from row 2, tokens are outside the filters in 1 rows"),
        ("mask_logits", "mask_logits fp32 3 100 5 0.9 no: counting from row 2, "),
    ],
)
def test_a_mismatch_in_the_last_slice_fails_the_sweep(monkeypatch, capsys, op, message):
    right = getattr(aiter_lite, op)
    monkeypatch.setattr(aiter_lite, op, lambda x, *k, **options: right(torch.cat([x[:-1], -x[-1:]]), *k, **options))
    monkeypatch.setattr(vocab_cases, "LOGITS_CHECKED_AT_ONCE", 200)
    assert sweep(["topk", "sample", "mask_logits"], [*SMALL, "--op", op]) == 1
    assert f"MISMATCH in {message}" in capsys.readouterr().out


@pytest.mark.parametrize("op", ["sample", "mask_logits"])
def test_an_operator_that_writes_nothing_fails_the_sweep(monkeypatch, op):
    assert sweep(["topk", "sample", "mask_logits"], [*SMALL, "--op", op]) == 0
    monkeypatch.setattr(aiter_lite, op, lambda logits, out, **options: out)
    assert sweep(["topk", "sample", "mask_logits"], [*SMALL, "--op", op]) == 1


def test_json(device, capsys):
    (result,) = bench_json(capsys, *SMALL, "--op", "sample", "--top-p", 0.5, "--per-row", "--device", device)
    case = {"op": "sample", "dtype": "fp32", "batch": 3, "vocab": 100, "topk": 5, "top_p": 0.5, "per_row": True}
    assert result.items() >= (case | {"mismatch": None, "behind_gemm_us": {}}).items()
    assert set(result["device_us"]) == {"aiter_lite", "torch"}
    assert set(result["peers_not_run"]) == {"flashinfer"}
    assert min(result["build_seconds"], result["module_bytes"], *result["device_us"].values()) > 0
    assert set(result["host_us"]) == ({"aiter_lite", "torch.sigmoid"} if device.type == "cuda" else set())


def test_top_k_sampling_is_checked_and_timed(device, capsys, monkeypatch):
    flags = [*SMALL, "--op", "top_k_sampling", "--quick", "--device", str(device)]
    (result,) = bench_json(capsys, *flags)
    assert result.items() >= {"op": "top_k_sampling", "batch": 3, "vocab": 100, "topk": 5, "mismatch": None}.items()
    assert set(result["device_us"]) == {"aiter_lite", "torch"}
    right = aiter_lite.top_k_sampling
    monkeypatch.setattr(aiter_lite, "top_k_sampling", lambda logits, **options: right(-logits, **options))
    assert cli.main(["bench", *flags]) == 1
    assert "MISMATCH in top_k_sampling " in capsys.readouterr().out


def test_the_tables_list_a_module_once_and_name_the_peer_they_lack(device, capsys):
    assert cli.main(["bench", "--op", "sample", "--batch", "1,2", "--vocab", "100", "--device", str(device)]) == 0
    _, times, *_, builds, notes = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert len(times[2:]) == 6
    assert [line.split()[:2] for line in builds] == [["Cold", "build"], ["op", "dtype"], ["sample", "fp32"]]
    if device.type == "cuda":
        assert notes.pop(0).startswith("The floor is")
    assert [note.split(":")[0] for note in notes] == ["flashinfer was not run"]


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("k", "p"), [(5, 0.7), (5, 1.0), (0, 0.7), (0, 1.0), (0, 0.0)])
def test_the_torch_baseline_does_the_same_job(device, k, p, per_row):
    logits = randn(30, 100, device=device)
    sample, mask = (
        measure.calls_of(vocab_case(op, logits.dtype, *logits.shape, k, p, per_row), device)["torch"]
        for op in ("sample", "mask_logits")
    )
    expected = Distribution(logits, top_k=k, top_p=p)
    expected.check_sample(*sample(logits))
    expected.check_mask(mask(logits))


@pytest.fixture
def flashinfer(monkeypatch):
    """A stand-in that takes the arguments of version 0.7.8, and notes its calls."""
    calls = set()

    def top_k(input, k, sorted=False, deterministic=False):
        calls.add(("top_k", k, sorted))
        return input.topk(k)

    def top_k_mask_logits(logits, top_k):
        calls.add(("top_k_mask_logits", top_k))
        return logits.clone()

    def top_p_sampling_from_probs(probs, top_p, *, seed=None, offset=None):
        calls.add(("top_p", top_p))
        return probs.argmax(-1)

    def top_k_top_p_sampling_from_logits(logits, top_k, top_p, *, seed=None, offset=None, top_k_max=None):
        calls.add(("top_k_top_p", top_k_max or top_k, *map(torch.is_tensor, (top_k, top_p, seed, offset))))
        return logits.argmax(-1)

    functions = [top_k, top_k_mask_logits, top_p_sampling_from_probs, top_k_top_p_sampling_from_logits]
    module = SimpleNamespace(**{function.__name__: function for function in functions}, calls=calls)
    module.softmax = lambda logits, temperature=None: logits.softmax(-1)
    monkeypatch.setitem(sys.modules, "flashinfer", module)
    return module


@pytest.mark.parametrize(
    ("op", "options", "call"),
    [
        ("topk", (5,), ("top_k", 5, True)),
        ("sample", (5, 0.9), ("top_k_top_p", 5, False, False, False, False)),
        ("sample", (5, 0.9, True), ("top_k_top_p", 5, True, True, True, True)),
        ("sample", (0, 0.9), ("top_p", 0.9)),
        ("top_k_sampling", (5,), ("top_k_top_p", 5, False, False, False, False)),
        ("mask_logits", (5,), ("top_k_mask_logits", 5)),
    ],
)
def test_flashinfer_gets_the_same_request(device, flashinfer, op, options, call):
    case = vocab_case(op, torch.float32, 3, 100, *options)
    case.peers(case.inputs(device), case.outputs(device))["flashinfer"]()(case.cycled(device)[0])
    assert flashinfer.calls == {call}


@needs_gpu
def test_flashinfer_is_timed_where_it_has_the_operator(flashinfer, capsys):
    topk, sample, mask = bench_json(capsys, *SMALL)
    assert set(topk["device_us"]) == set(sample["device_us"]) == {"aiter_lite", "torch", "flashinfer"}
    assert mask["peers_not_run"] == {"flashinfer": "NotImplementedError: it masks logits by top-k alone"}


def test_a_peers_time_is_compared_with_ours():
    case = vocab_case("topk", torch.float32, 3, 100, 5)
    result = measure.Result(case, None, {"aiter_lite": 2.0, "torch": 20.0, "flashinfer": 5.0})
    assert bench_report.as_text([result], torch.device("cpu")).split()[-4:] == ["5.00", "10.0x", "2.50x", "ok"]


@pytest.fixture
def real(tmp_path):
    path, logits = tmp_path / "logits.safetensors", randn(3, 50, dtype=torch.bfloat16)
    save_file({"router_logits": randn(2, 4, 8), "vocab_logits": logits}, path)
    return path, logits


@pytest.mark.usefixtures("no_cold_build")
def test_real_logits(device, capsys, real):
    (result,) = bench_json(capsys, "--logits", real[0], "--op", "mask_logits", "--device", device)
    assert [result[key] for key in ("dtype", "batch", "vocab", "topk", "mismatch")] == ["bf16", 3, 50, 20, None]


def test_real_rows_are_taken_in_turn_to_reach_the_batch(device, chosen, real):
    path, logits = real
    one, five = (case.cycled(device) for case in chosen("--logits", path, "--op", "topk", "--batch", "1,5"))
    assert torch.equal(torch.cat(one[:3]).cpu(), logits)
    assert torch.equal(five[0].cpu(), logits[[0, 1, 2, 0, 1]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 0", "argument --batch: expected positive integers"),
        ("--top-p 0.5,2", "argument --top-p: expected numbers from 0 to 1 separated by commas, got '2'"),
        ("--top-p nan", "expected numbers from 0 to 1"),
        ("--top-p x", "expected numbers from 0 to 1"),
        ("--vocab 99999999999", "--vocab must be from 1 to 16777216"),
        ("--batch 99999999999", "--batch must be from 1 to 1766 for topk with these sizes"),
        ("--op topk --topk 0", "--topk must be from 1 to 151936 for topk"),
        ("--op sample --vocab 8 --topk 9", "--topk must be from 0 to 8 for sample"),
        ("--op topk --top-p 0.5", "--top-p applies to --op sample, mask_logits, not to topk"),
        ("--op topk --per-row", "--per-row applies to --op sample, mask_logits, not to topk"),
        ("--op topk --num-tokens 4", "--num-tokens"),
        ("--op sample --no-renormalize", "--no-renormalize"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert message in error_of(*flags.split())
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(sweep(["topk", "sample", "mask_logits"], flags.split()))  # as the script does
    assert message in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--batch 4 --num-experts 8",
            "--batch applies to --op topk, sample, top_k_sampling, mask_logits, not to",
        ),
        ("--op topk,sample --batch 4 --num-experts 8", "--num-experts applies to --op route, "),
        ("--op topk_sigmoid --batch 4 --top-p 1", "mask_logits, not to topk_sigmoid"),
        ("--logits FILE --vocab 8", "--vocab cannot go with --logits"),
        ("--logits FILE --num-experts 8", "--num-experts cannot go with --logits"),
    ],
)
def test_flags_that_exclude_each_other(real, flags, message):
    assert message in error_of(*(real[0] if word == "FILE" else word for word in flags.split()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": torch.zeros(2, 2), "router_logits": torch.zeros(2, 2)}, "must hold a tensor named vocab_logits"),
        ({"vocab_logits": torch.zeros(2, 2).long()}, "got torch.int64"),
        ({"vocab_logits": torch.zeros(2, 0)}, "must have a last dimension of 1 to 16777216, got shape [2, 0]"),
        ({"vocab_logits": torch.zeros(0, 8)}, "must have at least one row, got shape [0, 8]"),
    ],
)
def test_bad_files(tmp_path, content, message):
    path = tmp_path / "logits.safetensors"
    save_file(content, path)
    error = error_of("--op", "topk", "--logits", path)
    assert str(path) in error
    assert message in error
