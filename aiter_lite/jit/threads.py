"""How many threads a CPU module may use. They are those of torch's OpenMP pool, which a fork does not copy.

GNU's runtime would have the child wait for them for ever. So the pool is ended before a fork, and each process starts
its own when it next needs one.
"""

import ctypes
import os
from pathlib import Path

import torch

_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40  # among the kernel's flags for a process

_end_pool = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)  # it came with OpenMP 5
_status = Path("/proc/self/stat")
_flags = int(_status.read_bytes().rpartition(b")")[2].split()[6]) if _status.exists() else 0
_pool_may_be_dead = bool(_flags & _PF_FORKNOEXEC)  # the fork came before this import
_just_forked = False


def count() -> int:
    global _just_forked
    if _pool_may_be_dead:
        return 1
    if _just_forked:
        # This has torch let go of its other pool's dead threads. At exit it would join the new ones in their place.
        torch.set_num_threads(torch.get_num_threads())
        _just_forked = False
    return torch.get_num_threads()


def _before_fork() -> None:
    if _end_pool and not _pool_may_be_dead:  # ending a dead one would hang
        _end_pool(_OMP_PAUSE_SOFT)


def _in_child() -> None:
    global _just_forked, _pool_may_be_dead
    _just_forked, _pool_may_be_dead = True, _pool_may_be_dead or not _end_pool


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
