"""The tensor checks of kernels/common/ffi.h and leading_dims.h, in their words. ops.arguments.reword adds the names."""

import torch
from torch import Tensor

from aiter_lite.overlap import overlaps_itself, share_memory


class Call:
    """A call's tensors by role. The first is the input, whose dimensions before its `own_dims` number the rows."""

    def __init__(self, own_dims: int = 1, **given: object) -> None:
        self.tensors = {role: value for role, value in given.items() if isinstance(value, Tensor)}
        self.input, first = next(iter(self.tensors.items()))
        self.leading = first.shape[: first.ndim - own_dims]
        self.rows = self.leading.numel()
        for role, tensor in self.tensors.items():
            if tensor.device != first.device or tensor.layout is not torch.strided:
                raise ValueError(f"{{{role}.name}} must be a dense tensor on the device of {{{self.input}.name}}")

    def require(self, holds: bool, role: str, rule: str, got: str = "shape") -> None:
        if not holds:
            raise (TypeError if got == "dtype" else ValueError)(f"{{{role}.name}} must {rule}, got {{{role}.{got}}}")

    def check_dtype(self, role: str, *allowed: torch.dtype) -> None:
        if self.tensors[role].dtype not in allowed:
            self.require(
                False, role, f"have dtype {' or '.join(', '.join(map(str, allowed)).rsplit(', ', 1))}", "dtype"
            )

    def check_dtype_of_input(self, role: str) -> None:
        same = self.tensors[role].dtype == self.tensors[self.input].dtype
        self.require(same, role, f"have the dtype of {{{self.input}.name}}, {{{self.input}.dtype}}", "dtype")

    def check_per_row(self, role: str, noun: str, *columns: int) -> None:
        """Its leading dimensions are the input's, or those flattened into one."""
        flat = (self.rows, *columns)
        rule = f"have shape {list(flat)}, a {noun} for each row of {{{self.input}.name}} {{{self.input}.shape}}"
        self.require(self.tensors[role].shape in (flat, (*self.leading, *columns)), role, rule)

    def check_apart(self, role: str, but: str = "") -> None:
        for other, tensor in self.tensors.items():
            if other not in (role, but) and share_memory(self.tensors[role], tensor):
                raise ValueError(f"{{{role}.name}} must have memory of its own, got that of {{{other}.name}}")

    def check_output_rows(self, role: str, columns: int) -> None:
        self.check_per_row(role, "row", columns)
        if (output := self.tensors[role]).numel():
            self.check_apart(role)
            writable = not overlaps_itself(output) and (columns == 1 or output.stride(-1) == 1)
            self.require(writable, role, "have contiguous rows that do not overlap", "strides")
