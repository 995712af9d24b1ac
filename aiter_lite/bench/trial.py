"""Runs one call of `aiter-lite check` on a device, and judges it on the CPU.

The device's torch only copies and views tensors, so that its bugs are not taken for ours.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from aiter_lite import capability
from aiter_lite.dispatch import Shape

Layout = Literal["packed", "unaligned", "strided"]
Tensors = dict[str, Tensor]

POISON_BYTE = 0x5A
MARGIN = 64  # elements before and after a tensor, which leave it aligned
DELAY_CYCLES = 20_000_000  # of the side stream: 10 ms at 2 GHz, and far more than a call costs the host


class Case(Protocol):
    """One call on hard inputs. It is pickled, so it makes its tensors, on the CPU, only when asked."""

    @property
    def op(self) -> str: ...

    @property
    def module(self) -> Shape: ...

    def called_with(self) -> dict[str, object]:
        """The run-time values that set it apart."""

    def inputs(self) -> Tensors: ...

    def outputs(self) -> list[Tensor]:
        """Made by `poisoned`."""

    def call(self, inputs: Tensors, outputs: list[Tensor]) -> None: ...

    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        """Raises AssertionError unless the outputs match the reference."""


class Trial(NamedTuple):
    case: Case
    mode: Literal["eager", "stream", "graph"] = "eager"

    @property
    def module(self) -> Shape:
        return self.case.module

    def __str__(self) -> str:
        values = self.module.options() | self.case.called_with() | {"mode": self.mode}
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
        case.call(placed, outputs)
        if self.mode != "eager":
            with torch.cuda.device(device):
                repeat = _on_a_side_stream if self.mode == "stream" else _from_a_graph
                repeat(lambda: case.call(placed, outputs), outputs)
                torch.cuda.synchronize()
        results = [_moved(tensor, cpu) for tensor in outputs]
        case.verify(inputs, results)
        for number, result in enumerate(results):
            result.copy_(poisoned(1, dtype=result.dtype)[0])
            if (_bytes_around(result) != POISON_BYTE).any():
                raise AssertionError(f"memory beside output {number} was written")


def poisoned(*shape: int, dtype: torch.dtype, gap: int = 0) -> Tensor:
    """A view into the middle of a poisoned buffer, whose rows are `gap` elements apart."""
    padded = torch.Size([*shape[:-1], shape[-1] + gap])
    buffer = torch.full(((padded.numel() + 2 * MARGIN) * dtype.itemsize,), POISON_BYTE, dtype=torch.uint8)
    return buffer.view(dtype)[MARGIN:-MARGIN].view(padded)[..., : shape[-1]]


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    """The same values. What lies between their rows or columns would win if a kernel read it."""
    if layout == "packed":
        return values.contiguous()
    width = values.shape[-1]
    wide = values.new_full((*values.shape[:-1], 2 * width + 1), torch.inf)
    return (wide[..., 1 : width + 1] if layout == "unaligned" else wide[..., 1::2]).copy_(values)


def edges(ranges: Iterable[list[int] | None], usual: int, most: int) -> list[int]:
    """The sizes on either side of the ends of a condition's ranges."""
    sizes = {size for low, high in filter(None, ranges) for size in (low - 1, low, high, high + 1)}
    return sorted(size for size in sizes | {usual} if 1 <= size <= most)


def around_thresholds(rows: Iterable[capability.Row]) -> list[int]:
    """The row counts on either side of each change of kernel."""
    return [row.most_rows + more for row in rows if row.most_rows for more in (0, 1)]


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
