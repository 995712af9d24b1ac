"""Every GPU kernel runs on the emulator, and the emulator catches the faults that it is there for."""

import re

import platforms
import pytest
import torch
from platforms import emulated
from sparse.sparse_support import checked as checked_ragged
from support import ROOT, checked, hard_logits, output_of, randint, randn, refuses, start_python
from vocab_support import checked_sample, checked_topk, hard_rows

from aiter_lite import moe_align
from aiter_lite.ops.experts import reference as reference_align

pytestmark = pytest.mark.skipif(bool(emulated.missing()), reason=f"needs {emulated.missing()}")


def align():
    for ids in (randint(0, 4, 50, 6), randint(0, 4, 1400, 6)):  # the second takes a cluster
        assert all(map(torch.equal, moe_align(ids, 4, 16), reference_align.moe_align(ids, 4, 16)))


def gate():
    checked(hard_logits(64, torch.float32), 6, score="sigmoid", bias=randn(64), num_groups=8, topk_groups=3)


def router():
    checked(hard_logits(100, torch.float32), 6, renormalize=True)


def general():
    checked(randn(2, 80), 3, num_groups=40, topk_groups=3, bias=randn(80))


def past_the_tuned_range():
    checked(hard_logits(1100, torch.float32)[::5], 9)  # rows that the sieve settles, and ties that overflow it


def narrow_sieve():
    # With no bias, and a team of less than a wave, only ids are listed. On sm_90 that takes this many rows.
    logits = hard_logits(96, torch.float32).repeat(2, 1)
    checked(logits, 6, renormalize=True, num_groups=6, topk_groups=3)


def vocabulary():
    logits = hard_rows(9001, torch.float32)[4:12]
    checked_topk(logits, 20)
    checked_topk(logits, 1100)
    checked_topk(logits[[0, 2]], 2100)  # in runs, which are then merged


def sampling():
    logits = hard_rows(9001, torch.bfloat16)[::4]
    checked_sample(logits, top_k=100, top_p=0.9)
    checked_sample(logits, top_p=0.9)


def sparse():
    scores = hard_rows(40001, torch.float32)[[4, 6, 9, 9, 17]]
    checked_ragged(scores, 512, starts=[0, 1, 2, 3, 0], lengths=[40001, 9000, 3000, 100, 40000])


def plant(monkeypatch, name, right, wrong, sanitized=False):
    def edit(source):
        assert right in source, "the kernel has changed, and this bug must be planted anew"
        return source.replace(right, wrong)

    emulated.emulated("planted", emulated.TARGETS[name], sanitized, edit).take_over(monkeypatch)


@pytest.mark.slow
def test_blocks_that_planned_on_stale_numbers_start_anew(monkeypatch):
    guess = "load.number(load.words());"
    plant(monkeypatch, "clusters", guess, f"is_guess && blockIdx.x % 3 ? blockIdx.x * 777 : {guess}")
    sparse()


def gives_a_wrong_result():
    return pytest.raises(AssertionError, check=lambda error: "planted anew" not in str(error))


@pytest.mark.parametrize(
    "case", [align, gate, router, general, past_the_tuned_range, narrow_sieve, vocabulary, sampling, sparse]
)
@pytest.mark.parametrize("name", emulated.TARGETS)
def test_the_kernels_as_they_are(monkeypatch, name, case):
    platforms.ALL[name].take_over(monkeypatch)
    case()


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        (align, "wave::Mask(1) << wave::lane()", "1u << wave::lane()"),
        (gate, ">> (threadIdx.x % SIZE & -LANES)", ">> (threadIdx.x % 32 & -LANES)"),
    ],
    ids=["a mask of 32 bits", "a lane counted modulo 32"],
)
def test_a_wave_size_bug_passes_with_32_lanes_and_is_caught_with_64(monkeypatch, case, right, wrong):
    plant(monkeypatch, "wave32", right, wrong)
    case()
    plant(monkeypatch, "wave64", right, wrong)
    with gives_a_wrong_result():
        case()


@pytest.mark.parametrize(
    ("name", "case", "right", "wrong"),
    [
        ("wave64", router, "FLIP_2 = 0x4e", "FLIP_2 = 0xe4"),
        ("wave32", general, "0x76543210, 0xfedcba98", "0x76543210, 0x76543210"),
        ("wave64", router, "__builtin_fmaxf(quiet(a),", "__builtin_fmaxf(a,"),
        ("wave32", align, "wave::lane());\n      wave::sync();", "wave::lane());"),
        ("wave64", general, "wave_result;\n  __syncthreads();", "wave_result;"),
        ("wave64", general, "kept[word] = 0;", ";"),
    ],
    ids=["a DPP control", "a row permutation", "a signalling NaN", "a wave's barrier", "a block's", "no initialising"],
)
def test_a_wrong_instruction_or_a_missing_step_is_caught(monkeypatch, name, case, right, wrong):
    plant(monkeypatch, name, right, wrong)
    with gives_a_wrong_result():
        case()


@pytest.mark.parametrize(
    ("name", "case", "right", "wrong", "rule"),
    [
        ("wave64", router, "if (__builtin_expect(wave::any(any_tie), false))", "if (any_tie)", "make a call together"),
        ("clusters", align, "if (cluster::size() > 1) cluster::wait();", "", "block that has ended"),
        ("wave64", general, '__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");', "", "lacks its fence"),
        ("wave32", gate, '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");', "", "lacks its fence"),
    ],
    ids=["lanes that diverge", "a block that leaves early", "no release", "no acquire"],
)
def test_a_broken_rule_is_named(monkeypatch, name, case, right, wrong, rule):
    plant(monkeypatch, name, right, wrong)
    with refuses(RuntimeError, rule):
        case()


def start_sanitized(*arguments):
    return start_python(*arguments, cwd=ROOT / "op_tests", **emulated.sanitizer_environment())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "right", "wrong", "report"),
    [
        (align, "min(first + i * step, end - 1)", "first + i * step", "AddressSanitizer: heap-"),
        (general, "kept[word] = 0;", "*(kept + word + 1) = 0;", "AddressSanitizer: global-buffer-overflow"),
    ],
    ids=["a read past a tensor", "a write past shared memory"],
)
def test_address_sanitizer_catches_an_overrun(case, right, wrong, report):
    planting = f"t.plant(pytest.MonkeyPatch(), 'wave64', {right!r}, {wrong!r}, True)"
    process = start_sanitized("-c", f"import pytest, targets.test_emulator as t; {planting}; t.{case.__name__}()")
    assert report in process.communicate(timeout=300)[1]
    assert process.returncode


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("wave64", "float32"), ("clusters", "bfloat16")])
def test_each_kernel_under_address_sanitizer(name, dtype):
    files = ["routing/test_route.py", "experts/test_align.py", "experts/test_sum.py", "sampling/test_sample_layouts.py"]
    chosen = f"(a_few_rows and (torch.{dtype} or not torch)) or not_trusted or skipped_slots"
    output = output_of(start_sanitized("-m", "pytest", "-v", f"--platform={name}-sanitized", "-k", chosen, *files))
    assert set(re.findall(r"(\w+/test_\w+\.py)::.* PASSED", output)) == set(files)
