"""One call of an operator, which `check`, `bench`, `tune`, the sweeps and the tests all take from its declaration."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

from aiter_lite.core import arguments, names
from aiter_lite.core.fields import Option, Record
from aiter_lite.core.key import Key
from aiter_lite.core.target import Target
from aiter_lite.harness import timing
from aiter_lite.harness.inputs import CPU, INPUT_SETS, Layout
from aiter_lite.harness.timing import Call, Timer

Tensors = dict[str, Tensor]
Flags = Mapping[str, Any]  # those that were given, each with a list of values
Grid = dict[str, Any]
Makers = dict[str, Callable[[], Call]]

TOKENS = [1, 64, 1024, 16384]


class Case(Record, abc.ABC):
    """A subclass adds its run-time sizes as fields. Those with an `Option` are flags of `bench`, and keys of its JSON.

    A case is pickled, so it makes its tensors only when asked. A `hard` one is only checked, and makes them on the CPU.
    """

    op: str  # its name for `--op`
    key: Key
    tokens: Annotated[int, Option("rows of the input", "num_tokens")] = 1
    hard: bool = False  # whether its inputs are troublesome, or ordinary
    layout: Layout = "packed"
    logits: Tensor | None = None  # real ones, from a file

    GRID: ClassVar[Grid] = {}
    UPDATED: ClassVar[tuple[str, ...]] = ()  # the inputs that a call changes
    SHOWCASE: ClassVar[dict[str, Flags]] = {}  # by name, what `bench` runs without any flags
    SPOT_TIMINGS: ClassVar[list[tuple[str, Flags]]] = []  # what `check` times
    FOLLOWS_GEMM: ClassVar[bool] = False  # whether `bench` also times it behind the GEMM that makes its input
    CYCLES_WEIGHTS: ClassVar[bool] = False  # whether its first input is a weight, which no earlier kernel writes
    SHOWS_BANDWIDTH: ClassVar[bool] = False
    PEERS_FILL_QUEUE: ClassVar[bool] = False  # with their many launches, as torch does, so that they have no host time

    @abc.abstractmethod
    def inputs(self, device: torch.device = CPU, seed: int = 0) -> Tensors:
        """Timed calls cycle through the first, with a new seed for each."""

    @abc.abstractmethod
    def outputs(self, device: torch.device = CPU) -> list[Tensor]:
        """Made by `poisoned`."""

    @abc.abstractmethod
    def bind(self, inputs: Tensors, outputs: list[Tensor]) -> Call:
        """The public function, as one of the first input alone. It is timed, so it should do nothing else."""

    @abc.abstractmethod
    def verify(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        """Raises AssertionError unless the outputs match the reference."""

    @abc.abstractmethod
    def rivals(self, inputs: Tensors, outputs: list[Tensor]) -> dict[str, Call]:
        """Under "torch", what people write without the operator; and any other calls that are not peers."""

    @classmethod
    @abc.abstractmethod
    def keys(cls, op: str, target: Target) -> Iterable[Key]:
        """Those that `check` tries under that name. Together they must reach each row of the capability table."""

    def peers(self, inputs: Tensors, outputs: list[Tensor]) -> Makers:
        """What makes each peer's call, or raises if it cannot."""
        return {}

    def run(self, inputs: Tensors, outputs: list[Tensor]) -> None:
        """Fills the outputs, which a function that makes its own results does not."""
        self.bind(inputs, outputs)(next(iter(inputs.values())))

    def cycled(self, device: torch.device) -> list[Tensor]:
        return [next(iter(self.inputs(device, seed).values())) for seed in range(INPUT_SETS)]

    def timer(self, in_engine: bool) -> Timer:
        return functools.partial(timing.engine_us, are_weights=self.CYCLES_WEIGHTS) if in_engine else timing.device_us

    def bytes_moved(self, inputs: Tensors, outputs: list[Tensor]) -> int:
        return sum(tensor.nbytes for tensor in (*inputs.values(), *outputs))

    @classmethod
    def hard_cases(cls, op: str, key: Any) -> list[Self]:
        """`check` also tries the first on both sides of each `most_rows`. `tune` tries the first three."""
        return [cls(op, key, tokens, hard=True) for tokens in (117, 1)]

    def resized(self, tokens: int) -> list[Self]:
        return [self.replace(tokens=tokens)]

    @classmethod
    def grids(cls, op: str, flags: Flags) -> list[Grid]:
        """The shapes that `bench` runs, as every combination of each grid's options.

        A list holds an option's defaults, and a function gives its default from the options before it. A flag replaces
        either, and is refused for any other value. A grid takes `--model` or `--logits` by having that entry at all.
        """
        return [cls.GRID | {"num_tokens": cls.GRID.get("num_tokens", TOKENS)}]  # the last one varies fastest

    @classmethod
    def implied(cls, flags: Flags) -> list[str]:
        """The names that `bench` may run for these flags if `--op` is left out."""
        return []

    def fitted(self) -> Self:
        """In its one normal form. Raises ValueError for options that do not go together, which `bench` passes over."""
        return self

    def limits(self) -> Iterator[tuple[str, int]]:
        """Options of its own, and the most of each that can be timed, given those before it."""
        yield "tokens", 2**20

    def check_limits(self) -> None:
        """Raises ValueError for a size that cannot be timed, which `bench` refuses."""
        flags = self.spelt(names.flag)
        for name, most in self.limits():
            arguments.integer(flags[name], getattr(self, name), 1, most, f" for {self.op} with these sizes")
        self.checked(flags)

    @property
    def rows_per_token(self) -> float:
        """What a token counts for in `most_rows`."""
        return 1

    @property
    def can_be_captured(self) -> bool:
        return True

    @classmethod
    def emptiest(cls, device: torch.device) -> tuple[Call, Tensor] | None:
        """A call that does next to nothing, and its input. The quickest of all operators' is the floor of a launch."""
        return None

    def built_for(self) -> dict[str, object]:
        """The values that choose the module, by their keys in the JSON."""
        return self.key.options() | {"op": self.op}

    def called_with(self) -> dict[str, object]:
        """The run-time values, likewise."""
        size, *others = [(name, getattr(self, field.name)) for name, field in self.option_fields().items()]
        return dict([*others, size] + [("layout", self.layout)] * self.hard)


def edges(ranges: Iterable[list[int] | None], usual: int, most: int) -> list[int]:
    """The sizes on either side of the ends of a condition's ranges."""
    sizes = {size for low, high in filter(None, ranges) for size in (low - 1, low, high, high + 1)}
    return sorted(size for size in sizes | {usual} if 1 <= size <= most)
