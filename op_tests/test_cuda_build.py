"""The CUDA kernels compile without a GPU."""

import pytest
import torch
from support import needs_cupy

from aiter_lite import BuildError, jit
from aiter_lite.dispatch import Routing
from aiter_lite.target import Target

pytestmark = needs_cupy
SLOW_ARCHS = [pytest.param(arch, marks=pytest.mark.slow) for arch in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")]
ROUTINGS = [
    Routing(torch.bfloat16, 8, 2, "softmax", True),
    Routing(torch.float16, 60, 4, "softmax", num_shared=1),
    Routing(torch.bfloat16, 128, 1, "sigmoid"),
    Routing(torch.float32, 256, 8, "softmax", True),
    Routing(torch.bfloat16, 512, 10, "softmax", True),
    Routing(torch.float32, 896, 16, "sigmoid", True, torch.bfloat16),
    Routing(torch.float32, 1024, 64, "softmax", True, torch.float32),
    Routing(torch.float16, 65536, 5000, "softmax", True, torch.float16),
]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", *SLOW_ARCHS])
@pytest.mark.parametrize("routing", ROUTINGS, ids=lambda routing: f"e{routing.num_experts}-k{routing.k}")
def test_a_small_module_that_links_no_runtime(arch, routing):
    path = jit.build(routing.spec(Target("cuda", arch)))
    library, cubin = path.read_bytes(), path.with_name("device.cubin").read_bytes()
    assert len(library) <= 100_000
    assert cubin in library
    assert int(arch.removeprefix("sm_")) in cubin[48:50]  # the ELF flags; which byte depends on NVRTC's version
    assert not any(name in library for name in (b"libtorch", b"libpython", b"libcudart", b"libnvrtc", b"GLIBC_"))


def test_an_arch_that_nvrtc_lacks(tmp_path):
    with pytest.raises(BuildError, match=r"(?s)NVRTC \d+\.\d+ failed with -arch=sm_999.*architecture"):
        jit.build(ROUTINGS[0].spec(Target("cuda", "sm_999")), tmp_path)
    assert not list(tmp_path.glob("*module_topk*"))
