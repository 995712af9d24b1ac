"""The vocabulary operators in `aiter-lite bench`, and their sweep. Nothing here asserts a speed."""

import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file
from support import randn

import aiter_lite
from aiter_lite import cli
from aiter_lite.cli import bench_report, sweep
from aiter_lite.core import registry
from aiter_lite.harness import measure
from aiter_lite.ops.sampling import cases as vocab_cases
from aiter_lite.ops.sampling.reference import Distribution
from harness.test_bench import bench_json, error_of, no_cold_build  # noqa: F401 (a fixture)

SMALL = ["--batch", "3", "--vocab", "100", "--topk", "5"]
PEERS = ["vllm", "vllm_triton", "sglang", "flashinfer", "flashinfer_cake", "sglang+flashinfer_cake"]


@pytest.fixture(autouse=True)
def no_peers(monkeypatch):
    for name in ("flashinfer", "sglang", "vllm"):
        monkeypatch.setitem(sys.modules, name, None)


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
    filters = {} if op == "topk" else {"top_p": top_p, "per_row": per_row}
    return key.operator.case(op, key, batch, vocab=vocab, topk=k, **filters)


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
        ("--batch 4 --drafts 5", {"verify"}),
    ],
)
def test_the_flags_choose_the_operators(chosen, flags, operators):
    assert {case.built_for()["op"] for case in chosen(*flags.split())} == operators


def test_every_combination_that_fits_is_run_once(chosen):
    cases = chosen("--op", "topk,sample", "--batch", 2, "--vocab", "4,9", "--topk", "0,5", "--top-p=.5,1", "--per-row")
    samples = [("sample", vocab, k, p, True) for p in (0.5, 1.0) for vocab, k in [(4, 0), (9, 0), (9, 5)]]
    requests = [(case.op, *map(case.called_with().get, ("vocab", "topk", "top_p", "per_row"))) for case in cases]
    assert requests == [("topk", 9, 5, None, False), *samples]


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
    assert list(result["peers_not_run"]) == PEERS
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
    assert {note.partition(" was not run: ")[0] for note in notes} == {*PEERS, "sglang+flashinfer"}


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


STEP = "--op sample --edits --logprobs 3 --temperature 0.7 --per-row --uint64-seeds --peaked"


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (STEP, {"edits": True, "logprobs": 3, "temperature": 0.7, "uint64_seeds": True, "peaked": True}),
        ("--op sample --temperature 0", {"temperature": 0, "topk": 0, "top_p": 1}),
        ("--op sample --edits --temperature 0.7", {"edits": True, "per_row": False}),
        ("--op sampling_probs --per-row", {"topk": 5, "top_p": 0.9}),
        ("--op verify", {"drafts": 3, "draft_probs": False}),
        ("--op verify --drafts 2 --draft-probs --edits", {"drafts": 2, "draft_probs": True, "edits": True}),
    ],
)
def test_the_whole_step_and_its_parts_are_checked_in_slices_and_timed(device, capsys, monkeypatch, flags, shown):
    monkeypatch.setattr(vocab_cases, "LOGITS_CHECKED_AT_ONCE", 200)
    (result,) = bench_json(capsys, *SMALL, *flags.split(), "--quick", "--device", device)
    assert result.items() >= (shown | {"batch": 3, "mismatch": None}).items()
    assert set(result["device_us"]) == {"aiter_lite", "torch"}


@pytest.mark.parametrize(
    ("flags", "function", "ignored"),
    [
        (STEP, "sample", {"bitmask": None}),
        (STEP, "sample", {"penalties": None}),
        (STEP, "sample", {"seed": 1}),
        (STEP, "token_logprobs", {"temperature": 2.0}),
        ("--op sample", "sample", {"offset": 0}),
        ("--op verify --draft-probs", "verify", {"draft_probs": None}),
    ],
)
def test_an_argument_that_is_ignored_is_a_mismatch(monkeypatch, capsys, flags, function, ignored):
    right = getattr(aiter_lite, function)
    monkeypatch.setattr(aiter_lite, function, lambda logits, **options: right(logits, **options | ignored))
    assert cli.main(["bench", "--batch", "20", "--vocab", "100", "--topk", "5", "--quick", *flags.split()]) == 1
    assert "MISMATCH in " in capsys.readouterr().out


def test_one_command_has_each_mix_of_filters_and_greedy_once(chosen):
    cases = chosen("--op", "sample", "--batch", 1, "--temperature", "0.7,0", "--topk", "20,0", "--top-p", "0.9,1")
    mixes = [(0.7, 20, 0.9), (0.7, 0, 0.9), (0.7, 20, 1), (0.7, 0, 1), (0, 0, 1)]
    assert [(case.temperature, case.topk, case.top_p) for case in cases] == mixes


def test_seeds_are_int64_unless_asked(chosen):
    flags = "--op", "sample", *SMALL, "--per-row"
    seeds = [case.inputs()["seed"] for more in ([], ["--uint64-seeds"]) for case in chosen(*flags, *more)]
    assert [(each.dtype, each.tolist()) for each in seeds] == [(torch.int64, [7, 8, 9]), (torch.uint64, [7, 8, 9])]


def test_peaked_rows_have_a_small_nucleus_and_the_usual_ones_a_large_one(chosen):
    def nuclei(*flags):
        (case,) = chosen("--op", "topk", "--batch", 9, "--vocab", 30000, *flags)
        return (case.inputs()["logits"].softmax(-1).sort(descending=True).values.cumsum(-1) < 0.9).sum(-1)

    assert nuclei("--peaked").median() < 100 < 15000 < nuclei().min()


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
        ("--op topk --top-p 0.5", "--top-p applies to --op sample, mask_logits, sampling_probs, verify, not to topk"),
        ("--op topk --per-row", "--per-row applies to --op sample, mask_logits, sampling_probs, verify, not to topk"),
        ("--op mask_logits --edits", "--edits applies to --op sample, sampling_probs, verify, not to mask_logits"),
        ("--op sample --drafts 2", "--drafts applies to --op verify, not to sample"),
        ("--op verify --drafts 257", "--drafts must be from 1 to 256"),
        ("--op verify --drafts 5 --batch 589", "--batch must be from 1 to 588 for verify"),
        ("--op token_logprobs --vocab 4", "--logprobs must be from 0 to 4 for token_logprobs"),
        ("--op sample --vocab 8 --logprobs 9", "--logprobs must be from 0 to 8 for sample"),
        *((f"--op sample --temperature={t}", "--temperature must be at least 0") for t in ("-1", "nan", "1e39")),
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
            "--batch applies to --op topk, sample, top_k_sampling, mask_logits, sampling_probs, token_logprobs, ",
        ),
        ("--op topk,sample --batch 4 --num-experts 8", "--num-experts applies to --op route, "),
        ("--op topk_sigmoid --batch 4 --top-p 1", "verify, not to topk_sigmoid"),
        ("--logits FILE --vocab 8", "--vocab cannot go with --logits"),
        ("--logits FILE --peaked", "--peaked cannot go with --logits"),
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
