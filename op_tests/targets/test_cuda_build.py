"""The CUDA kernels compile without a GPU, and run-time values compile nothing. See also test_compile_matrix.py."""

import zlib

import pytest
import torch
from launcher_support import cubin_in
from support import DTYPES, needs_cupy, randn

import aiter_lite
from aiter_lite import BuildError, jit
from aiter_lite.core import dispatch
from aiter_lite.core.target import Target
from aiter_lite.jit import cuda
from aiter_lite.ops.experts.declaration import AlignKey, SumKey
from aiter_lite.ops.routing.declaration import RouteKey
from aiter_lite.ops.sampling.declaration import MaskKey, SampleKey, TopkKey

ROUTINGS = [
    RouteKey(torch.bfloat16, 8, 2, "softmax", True),
    RouteKey(torch.float16, 60, 4, "softmax", num_shared=1),
    RouteKey(torch.bfloat16, 128, 1, "sigmoid"),
    RouteKey(torch.float32, 256, 8, "softmax", True),
    RouteKey(torch.bfloat16, 512, 10, "softmax", True),
    RouteKey(torch.float32, 896, 16, "sigmoid", True, torch.bfloat16),
    RouteKey(torch.float32, 1024, 64, "softmax", True, torch.float32),
    RouteKey(torch.float16, 65536, 5000, "softmax", True, torch.float16),
    RouteKey(torch.float32, 256, 7, "sigmoid", True, torch.float32, num_groups=8, topk_groups=4, counted=True),
    RouteKey(torch.bfloat16, 384, 6, "sqrtsoftplus", True, num_shared=1, capped=True, hashed=True, dialect="route"),
    RouteKey(torch.float16, 4100, 9, "softmax", True, torch.float32, 2, 2050, 7, dialect="sglang"),
]
SAMPLING_BUILDS = [
    ("sm_75", TopkKey(torch.float16)),
    ("sm_80", MaskKey(torch.bfloat16)),
    ("sm_90", SampleKey(torch.float32)),
]


def check_build(module, arch, most_bytes):
    library = jit.build(module.spec(Target("cuda", arch))).read_bytes()
    cubin = cubin_in(library)
    assert len(library) - len(zlib.compress(cubin)) + len(cubin) <= most_bytes
    assert cubin[18] == 190  # EM_CUDA
    assert int(arch.removeprefix("sm_")) in cubin[48:50]  # the ELF flags; which byte depends on NVRTC's version
    assert not any(name in library for name in (b"libtorch", b"libpython", b"libcudart", b"libnvrtc", b"GLIBC_"))


@pytest.mark.sweep
@needs_cupy
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
@pytest.mark.parametrize("routing", ROUTINGS, ids=lambda routing: f"e{routing.num_experts}-k{routing.k}")
def test_a_small_module_that_links_no_runtime(arch, routing):
    check_build(routing, arch, 100_000)


@needs_cupy
@pytest.mark.parametrize(
    ("arch", "sampling"), SAMPLING_BUILDS, ids=lambda part: part if isinstance(part, str) else part.label
)
def test_a_vocabulary_module_that_links_no_runtime(arch, sampling):
    check_build(sampling, arch, 300_000)


@needs_cupy
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_small_align_modules_that_link_no_runtime(arch):
    for aligning in [*(AlignKey(n) for n in (8, 896)), *(SumKey(t) for t in DTYPES)]:
        check_build(aligning, arch, 100_000)


@needs_cupy
def test_an_arch_that_nvrtc_lacks(tmp_path):
    with pytest.raises(BuildError, match=r"NVRTC \d+\.\d+ cannot compile for sm_999, only for .*sm_90"):
        jit.build(ROUTINGS[0].spec(Target("cuda", "sm_999")), tmp_path)
    assert not list(tmp_path.glob("*module_topk*"))


def test_a_new_shape_or_option_of_a_vocabulary_operator_compiles_nothing(device, monkeypatch):
    requested, load = [], jit.load
    monkeypatch.setattr(dispatch, "loaded", {})
    monkeypatch.setattr(jit, "load", lambda spec: requested.append(spec.label) or load(spec))
    for seed, (batch, vocab, k, p) in enumerate([(1, 50, 1, 1.0), (17, 5000, 65, 0.9), (70, 9001, 2000, 0.1)]):
        logits = randn(batch, vocab, device=device)
        ks, ps = (torch.full((batch,), value, device=device) for value in (k, p))
        aiter_lite.topk(logits, k, largest=seed != 1)
        aiter_lite.sample(logits, temperature=p, top_k=k, top_p=p, min_p=p / 9, seed=seed, offset=seed)
        aiter_lite.sample(logits, temperature=ps, top_k=ks, top_p=ps, seed=ks, raw_logprobs=True)
        aiter_lite.top_k_sampling(logits, k)
        aiter_lite.mask_logits(logits, top_k=k, top_p=p)
        aiter_lite.compat.vllm.apply_top_k_top_p(logits, ks, ps)
    assert requested == ["topk-float32", "sample-float32", "mask_logits-float32"]


@needs_cupy
@pytest.mark.parametrize(("arch", "built"), [("sm_103", 100), ("sm_121", 120), ("sm_110", None)])
def test_an_arch_that_nvrtc_lacks_gets_the_binary_of_its_family(cache, monkeypatch, arch, built):
    monkeypatch.setattr(cuda._nvrtc(), "getSupportedArchs", lambda: (75, 80, 86, 89, 90, 100, 120))
    spec = SumKey(torch.float32).spec(Target("cuda", arch))
    if built is None:
        with pytest.raises(BuildError, match=r"NVRTC [0-9.]+ cannot compile for sm_110, only for sm_75, "):
            jit.build(spec)
    else:
        library = jit.build(spec).read_bytes()
        assert built in cubin_in(library)[48:50]
