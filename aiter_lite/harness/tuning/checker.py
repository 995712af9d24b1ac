"""Checks modules on hard inputs. All that can serve a shape must give the same bits, so the reference runs once."""

from typing import Any, cast

import torch
from torch import Tensor

from aiter_lite.harness.case import Case, Tensors
from aiter_lite.harness.compare import require_equal
from aiter_lite.harness.trial import Trial


class Checker:
    """A Case whose first outputs go to the reference, unless they are `trusted`. Later ones must equal those."""

    def __init__(self, case: Case, trusted: bool = False) -> None:
        self._case, self._trusted, self._inputs = case, trusted, case.inputs()
        self._right: list[Tensor] = []

    def failure(self, device: torch.device) -> str | None:
        """Of the module that is serving."""
        return Trial(cast(Case, self)).failure(device)

    def inputs(self) -> Tensors:
        return self._inputs

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        if not self._right:
            if not self._trusted:
                self._case.verify(inputs, outputs)
            self._right = [output.clone() for output in outputs]
        for number, (got, right) in enumerate(zip(outputs, self._right, strict=True)):
            require_equal(f"the values of output {number}", got, right)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._case, name)
