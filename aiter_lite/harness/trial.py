"""Runs one call of `aiter-lite check` on a device, and judges it on the CPU.

The device's torch only copies and views tensors, so that its bugs are not taken for ours.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from aiter_lite.core.key import Key
from aiter_lite.core.target import Target
from aiter_lite.harness import sweep
from aiter_lite.harness.case import Case
from aiter_lite.harness.inputs import POISON_BYTE, poisoned

DELAY_CYCLES = 20_000_000  # of the side stream: 10 ms at 2 GHz, and far more than a call costs the host


class Trial(NamedTuple):
    case: Case
    mode: Literal["eager", "stream", "graph"] = "eager"

    @property
    def key(self) -> Key:
        return self.case.key

    def __str__(self) -> str:
        values = self.key.options() | self.case.called_with() | {"mode": self.mode}
        return " ".join([self.case.op, *(f"{name}={value}" for name, value in values.items() if name != "op")])

    def failure(self, device: torch.device) -> str | None:
        """What went wrong, if anything did."""
        try:
            self._run(device)
        except AssertionError as error:
            return str(error) or repr(error)
        except Exception as error:  # a build, a launch or the runtime: the other trials may still pass
            return f"{type(error).__name__}: {error}"
        return None

    def _run(self, device: torch.device) -> None:
        case, cpu = self.case, torch.device("cpu")
        inputs = case.inputs()
        placed = {name: _moved(tensor, device) for name, tensor in inputs.items()}
        outputs = [_moved(tensor, device) for tensor in case.outputs()]
        case.run(placed, outputs)
        if self.mode != "eager":
            with torch.cuda.device(device):
                repeat = _on_a_side_stream if self.mode == "stream" else _from_a_graph
                repeat(lambda: case.run(placed, outputs), outputs)
                torch.cuda.synchronize()
        results = [_moved(tensor, cpu) for tensor in outputs]
        updated = {name: _moved(tensor, cpu) for name, tensor in placed.items() if name in case.UPDATED}
        case.verify(inputs | updated, results)
        for number, result in enumerate(results):
            result.copy_(poisoned(1, dtype=result.dtype)[0])
            if (_bytes_around(result) != POISON_BYTE).any():
                raise AssertionError(f"memory beside output {number} was written")


def trials(ops: list[str], target: Target, device: torch.device) -> list[Trial]:
    """All that is checked under those names: the target's rows of the capability table, with tensors on the device."""
    found: list[Trial] = []
    for op in ops:
        first, *_ = cases = list(sweep.hard_cases(op, target))
        found += map(Trial, cases)
        found += [Trial(first, "stream"), Trial(first, "graph")] * (device.type == "cuda" and first.can_be_captured)
    return found


def _bytes_around(view: Tensor) -> Tensor:
    return view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0).view(torch.uint8)


def _moved(view: Tensor, device: torch.device) -> Tensor:
    """A copy with the same strides, alignment and surroundings, all of which `to` would drop."""
    memory = _bytes_around(view).to(device, copy=True).view(view.dtype)
    return memory.as_strided(view.shape, view.stride(), view.storage_offset())


def _poison(outputs: list[Tensor]) -> None:
    for output in outputs:
        _bytes_around(output).fill_(POISON_BYTE)


def _on_a_side_stream(call: Callable[[], None], outputs: list[Tensor]) -> None:
    """A kernel that starts on another stream ends during the delay, and its results are then poisoned."""
    _poison(outputs)  # loading that kernel may wait for the device, which must not use up the delay
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        _poison(outputs)
        call()


def _from_a_graph(call: Callable[[], None], outputs: list[Tensor]) -> None:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        call()
    torch.cuda.synchronize()  # a kernel that escaped the capture must not write after the poison
    _poison(outputs)
    graph.replay()
    torch.cuda.synchronize()  # before the graph is freed
