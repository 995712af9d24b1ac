"""Every kernel of the capability table compiles for every GPU, and the tuned ones keep their values in registers."""

import gzip
import hashlib
import itertools
import os
import re
import tomllib
from dataclasses import replace

import pytest
import torch
from launcher_support import cubin_in, needs_clang
from support import DTYPES, gpu_compiler_version, needs_cupy

from aiter_lite import BuildError, jit
from aiter_lite.core import capability, registry, settings
from aiter_lite.core.target import AMD_ARCHS, target_named
from aiter_lite.jit.cuda import Cuda
from aiter_lite.jit.hip import Hip
from aiter_lite.ops.experts.declaration import AlignKey, SumKey
from aiter_lite.ops.experts.declaration_sorting import SortingKey
from aiter_lite.ops.fused.declaration import GateAndAlignKey, GateKey, RouteAndAlignKey
from aiter_lite.ops.routing.declaration import ROUTE, RouteKey
from aiter_lite.ops.sparse.declaration import RaggedKey

MATRIX = ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
LISTED = list(itertools.chain(*tomllib.loads((settings.CONFIGS / "targets.toml").read_text(encoding="utf-8")).values()))
GPUS = [arch for arch in LISTED if arch.startswith(("sm_", "gfx"))]
FOR_MODELS = [{"op": op} for op in ("topk", "mask_logits", "sample")]
FURTHER_SAMPLERS = [
    *({"op": op} for op in ("token_logprobs", "sampling_probs", "verify")),
    *({"op": op, "edits": True} for op in ("sample", "sampling_probs", "verify")),
]


def each_of(archs):
    marked = [pytest.param(arch, marks=needs_clang if arch in AMD_ARCHS else needs_cupy) for arch in archs]
    return pytest.mark.parametrize("target", marked, indirect=True)


@pytest.fixture
def target(request):
    return target_named(request.param)


class StrictCuda(Cuda):
    def device_flags(self, arch):
        strict = ["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"]
        return [*super().device_flags(arch), *(f"--ptxas-options={option}" for option in strict)]


class HipAsText(Hip):
    def device_flags(self, arch):
        return [*super().device_flags(arch), "-S"]


def compiled(source, target, folder):
    """NVRTC's complaints about memory, or clang's assembly."""
    if target.backend == "cuda":
        (folder / "device.cu").write_text(source, encoding="utf-8")
        try:
            StrictCuda().compile_device(target.arch, folder)
        except BuildError as error:
            if found := re.findall("(?:Registers are spilled|Local memory used).*", str(error)):
                return "\n".join(found)
            raise
        return ""
    (folder / "device.hip").write_text(source, encoding="utf-8")
    HipAsText().compile_device(target.arch, folder)
    return (folder / "device.hsaco").read_text(encoding="utf-8")


@pytest.fixture
def overflows(target, tmp_path, pytestconfig):
    """Lists what a source takes besides registers and shared memory. The compiler's output stays in pytest's cache."""
    flags = (StrictCuda() if target.backend == "cuda" else HipAsText()).device_flags(target.arch)
    folder = pytestconfig.cache.mkdir("compile_matrix")

    def overflows(source):
        key = hashlib.sha256(repr([gpu_compiler_version(target), flags, source]).encode()).hexdigest()
        if not (kept := folder / f"{key}.gz").exists():
            partial = kept.with_suffix(f".{os.getpid()}")
            partial.write_bytes(gzip.compress(compiled(source, target, tmp_path).encode(), 1))
            partial.replace(kept)
        text = gzip.decompress(kept.read_bytes()).decode()
        return text.splitlines() if target.backend == "cuda" else overflows_in(text, source, target)

    return overflows


def overflows_in(text, source, target):
    assert set(re.findall(r"\.wavefront_size: +(\d+)", text)) == {str(target.wave_size)}
    assert not re.search(r"v_\w*rev\w*_dpp", text), "LLVM has folded DPP into these with the operands swapped"
    uses = re.findall(r"\.(private_segment_fixed_size|[sv]gpr_spill_count): +(\d+)", text)
    assert len(uses) == 3 * source.count('extern "C" __global__')
    return [use for use in uses if int(use[1])]


def are_scalar_spills(found, target):
    """Waves of 64 run out of scalar registers. Those spill to the lanes of a vector register, and not to memory."""
    return all(target.wave_size == 64 and use[0] == "sgpr_spill_count" for use in found)


def hardest_routing(row):
    """The largest shape that the row takes, with the widest keys, the most steps, and lanes that are not full."""
    experts, k = row.when.get("num_experts", [0, 4224])[1], row.when.get("k", [0, 4100])[1]
    groups = min(row.when.get("groups", [1, 1])[1], 64)
    if "computed" not in row.when.get("dtype", ["computed"]):
        return RouteKey(row.when["dtype"][0], experts - 1, k, "softmax")
    routing = RouteKey(torch.float32, experts - groups, k, "softmax", True, torch.float32, capped=True)
    if row.kernel == "spread" and groups > 1:  # whose groups are whole waves
        routing = routing.replace(num_experts=experts)
    return routing.replace(hashed="hashed" in row.when, num_groups=groups, topk_groups=max(groups - 1, 1))


@pytest.mark.slow
@each_of(MATRIX)
def test_each_router(target, overflows, monkeypatch):
    rows = [row for row in capability.table(ROUTE) if row.serves(target)]
    rows = {(row.symbol, row.threads, hardest_routing(row)): row for row in rows}
    for (*_, routing), row in rows.items():
        # On sm_90 this also gives the kernel's copy for strided rows. Elsewhere one kernel takes every layout.
        monkeypatch.setattr(capability, "rows", lambda *_, row=row: [replace(row, most_rows=None)])
        found = overflows(routing.spec(target).render("device"))
        assert not found or row.kernel == "general", (row, routing)  # which is not tuned


@pytest.mark.slow
@each_of(MATRIX)
def test_align_and_sum(target, overflows):
    for shape in [*(AlignKey(n) for n in (8, 896)), SortingKey(896), *(SumKey(t) for t in DTYPES)]:
        assert not overflows(shape.spec(target).render("device")), shape


def hardest_fusings():
    """Each kind of tile and each picker, at the table's limits. docs/targets.md lists the shapes known to spill."""
    fp32, bf16 = torch.float32, torch.bfloat16
    router = RouteKey(fp32, 1023, 63, "softmax", True, fp32, 1, capped=True, counted=True, dialect="route")
    grouped = router.replace(num_experts=992, k=64, num_shared=0, num_groups=32, topk_groups=31)
    return [
        GateKey.around(router, bf16, bf16),
        GateKey.around(grouped, fp32, fp32),
        RouteAndAlignKey.around(router.replace(k=23)),
        GateAndAlignKey.around(router.replace(num_experts=511, k=23, placed=True), bf16, bf16),
        RouteAndAlignKey.around(router.replace(k=23, hashed=True)),
    ]


@pytest.mark.slow
@each_of(MATRIX)
def test_the_fused_operators(target, overflows, monkeypatch):
    monkeypatch.setattr("aiter_lite.core.tuned.files", list)
    for shape in hardest_fusings():
        assert shape.max_rows(target)
        found = overflows(shape.spec(target).render("device"))
        assert are_scalar_spills(found, target), (shape, found)


def name_of(options):
    return options["op"] + "-edits" * ("edits" in options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", FOR_MODELS, ids=name_of)
@each_of(MATRIX)
def test_each_vocabulary_operator(target, options, dtype, overflows):
    assert not overflows(registry.parse(options | {"dtype": dtype}).spec(target).render("device"))


@pytest.mark.slow
@pytest.mark.parametrize("options", FURTHER_SAMPLERS, ids=name_of)
@each_of(MATRIX)
def test_each_further_sampler(target, options, overflows):
    """They read rows by the same code as those above, and float32 takes the most registers."""
    for dtype in DTYPES if target.arch == "sm_90" else [torch.float32]:
        found = overflows(registry.parse(options | {"dtype": dtype}).spec(target).render("device"))
        assert not found or ("edits" in options and are_scalar_spills(found, target)), (dtype, found)


@pytest.mark.slow
@each_of(MATRIX)
def test_ragged_topk(target, overflows):
    """`topk` above has the same selection in each dtype, and engines' scores are float32."""
    for dtype in DTYPES if target.arch == "sm_90" else [torch.float32]:
        found = overflows(RaggedKey(dtype).spec(target).render("device"))
        assert are_scalar_spills(found, target), (dtype, found)


@each_of(["sm_90", "gfx942"])
def test_a_list_that_leaves_the_registers_is_found(target, overflows):
    source = RouteKey(torch.float32, 1024, 64, "softmax").spec(target).render("device")
    assert not overflows(source)
    planted = source.replace("pick<FIRST, at_most(LANES, K - FIRST)>(ranked, lane)", "ranked[(FIRST + lane) % K]")
    assert overflows(planted)


@pytest.mark.slow
@each_of(GPUS)
def test_each_listed_gpu_gets_a_module_of_its_own_code(target):
    library = jit.build(RouteKey(torch.bfloat16, 64, 4, "softmax").spec(target)).read_bytes()
    if target.backend == "cuda":
        assert int(target.arch.removeprefix("sm_")) in cubin_in(library)[48:50]  # the ELF flags
    else:
        assert f"amdgcn-amd-amdhsa--{target.arch}".encode() in library[library.index(b"\x7fELF", 1) :]


def test_every_amd_arch_is_listed():
    assert {*MATRIX, *AMD_ARCHS} <= set(GPUS)
