"""The AMD backend. Clang compiles the kernels, with no header or library of ROCm."""

from pathlib import Path
from typing import ClassVar

from aiter_lite.jit import host
from aiter_lite.jit.gpu import Gpu


class Hip(Gpu):
    sources: ClassVar = {"device.hip": "device", "launcher.cpp": "launcher"}
    intermediates: ClassVar = ["device.hsaco", "launcher.s"]

    def device_flags(self, arch: str) -> list[str]:
        return [
            *("-x", "hip", f"--offload-arch={arch}", "--cuda-device-only", "--no-gpu-bundle-output"),
            *("-nogpulib", "-nogpuinc", "-mcode-object-version=5"),
            *("-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv"),
            # Inline everything, lambdas too: a call needs a stack, in scratch memory.
            *("-mllvm", "-amdgpu-early-inline-all=true", "-mllvm", "-amdgpu-function-calls=false"),
        ]

    def compile_device(self, arch: str, folder: Path) -> str:
        host.run(["clang-22", *self.device_flags(arch), "device.hip", "-o", "device.hsaco"], folder)
        return "clang"
