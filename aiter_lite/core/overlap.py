"""Whether tensors have memory in common, where no native module checks it. The method is kernels/common/overlap.h's."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    start: int  # in bytes, as is the item size
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]

    def steps(self) -> list[tuple[int, int]]:
        """The length of each in bytes, and how often it can be taken."""
        steps = [(stride * self.itemsize, size - 1) for stride, size in zip(self.strides, self.shape, strict=True)]
        return [(length, most) for length, most in [(1, self.itemsize - 1), *steps] if length and most]

    def overlaps(self, other: "Layout") -> bool:
        if 0 in self.shape or 0 in other.shape:
            return False
        joined: list[tuple[int, int]] = []
        for length, most in sorted(self.steps() + other.steps()):
            if joined and length % joined[-1][0] == 0 and (ratio := length // joined[-1][0]) <= joined[-1][1] + 1:
                joined[-1] = (joined[-1][0], joined[-1][1] + ratio * most)
            else:
                joined.append((length, most))
        return _add_up_to(joined, other.start + _reach(other.steps()) - self.start)


def overlaps_itself(tensor: Tensor) -> bool:
    """No two elements do if each dimension steps past all that the dimensions with smaller strides cover."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in tensor.shape
        covered += (size - 1) * stride
    return False


def share_memory(first: Tensor, second: Tensor) -> bool:
    """For two tensors on one device."""
    return _are_comparable(first, second) and _layout(first).overlaps(_layout(second))


def start_together(first: Tensor, second: Tensor) -> bool:
    return _are_comparable(first, second) and _layout(first).start == _layout(second).start


def _are_comparable(first: Tensor, second: Tensor) -> bool:
    """Only where `data_ptr` is an address can we tell that two storages borrow the same memory."""
    return _has_address(first) or first.untyped_storage() is second.untyped_storage()


def _has_address(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


def _layout(tensor: Tensor) -> Layout:
    start = tensor.data_ptr() if _has_address(tensor) else int(tensor.storage_offset()) * tensor.itemsize
    return Layout(start, tensor.itemsize, tensor.shape, tensor.stride())


def _reach(steps: Sequence[tuple[int, int]]) -> int:
    return sum(length * most for length, most in steps)


def _add_up_to(steps: Sequence[tuple[int, int]], distance: int) -> bool:
    if not steps:
        return distance == 0
    *shorter, (length, most) = steps
    least = max(-((_reach(shorter) - distance) // length), 0)
    counts = range(least, min(most, distance // length) + 1)
    return any(_add_up_to(shorter, distance - taken * length) for taken in counts)
