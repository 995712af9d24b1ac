"""Each CPU arch's real modules: x86-64's levels in this process, and Arm's under qemu unless this is an Arm machine."""

import platform

from aiter_lite import jit
from aiter_lite.core.target import CPU_MACHINES, Target, cpu_archs
from platforms import qemu
from platforms.base import Platform


def platform_for(arch):
    target = Target("cpu", arch)
    if arch == "armv8-a" and platform.machine() != target.machine:
        return Platform(arch, target, lambda shape: qemu.load(shape.spec(target)), qemu.missing, slow=True)
    missing = None if arch in cpu_archs() else f"a CPU that runs {arch}"
    return Platform(arch, target, lambda shape: jit.load(shape.spec(target)), lambda: missing)


PLATFORMS = [platform_for(arch) for arch in CPU_MACHINES]
