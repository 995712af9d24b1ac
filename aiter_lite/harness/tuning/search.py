"""Tunes one query. Its row counts are cut into spans, each of which keeps its current choice unless one is faster."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from aiter_lite import jit
from aiter_lite.core.capability import Row
from aiter_lite.core.choices import Choice
from aiter_lite.core.errors import BuildError
from aiter_lite.core.target import Target
from aiter_lite.core.tuned import Steps
from aiter_lite.harness import timing
from aiter_lite.harness.case import Case
from aiter_lite.harness.tuning.checker import Checker
from aiter_lite.harness.tuning.modules import Forceable, Module

Timed = tuple[timing.Call, list[torch.Tensor]]  # with the inputs that it cycles through

# Shares of the current time.
WINS = 0.98
WINS_AS_A_NEW_KERNEL = 0.95  # which adds to every build, and to the size of a prebuild
SAME = 1.01
TOO_SLOW = 1.4  # no other threads or pdl will make up for this
FINALISTS, ROUNDS = 3, 2


@dataclass
class Span:
    least: int
    most: int
    current: Choice
    chosen: Choice
    times: dict[int, list[float]] = field(default_factory=dict)  # at each end, before and after


class Search:
    def __init__(
        self, case: Case, target: Target, device: torch.device, sizes: Sequence[int] | None, in_engine: bool = False
    ) -> None:
        """The case is timed at each of the sizes."""
        self.case, self.key, self.target, self.device = case, case.key, target, device
        self.in_engine = in_engine
        self.current, tunables = self._current(), case.key.operator.tunables
        # A chain of kernels is never faster without overlap, but one between others may be.
        choices = tunables.choices(self.key.query(), target)
        self.candidates = [each for each in choices if each.pdl != "off" or in_engine or not target.has_pdl]
        self.errors: list[dict[str, str]] = []
        ends = set(sizes or [min(size, dict(case.limits())["tokens"]) for size in tunables.sizes])
        ends |= {most for most, _ in self.current if most and most < max(ends)}
        self.spans = []
        for below, most in itertools.pairwise([0, *sorted(ends)]):
            choice = next(choice for limit, choice in self.current if most <= (limit or most))
            self.spans.append(Span(below + 1, most, choice, choice))

    def steps(self) -> Steps:
        """Above the largest size that was measured, the current ones stay."""
        steps: Steps = [(span.most, span.chosen) for span in self.spans]
        steps += [(most, choice) for most, choice in self.current if not most or most > self.spans[-1].most]
        return [list(run)[-1] for _, run in itertools.groupby(steps, key=lambda step: step[1])]

    def spec(self) -> jit.Spec:
        """The real module, with what is chosen so far."""
        return self.key.spec(self.target, [self._row(choice, most) for most, choice in self.steps()])

    def candidate_specs(self) -> list[jit.Spec]:
        # The first row is the one that a router's module copies for any layout.
        first = self.current[0][1]
        firsts = {each.threads: each for each in self.candidates if each._replace(threads=first.threads) == first}
        lists = [[firsts.get(group[0].threads, first), *group] for group in self._groups()]
        return [Forceable(**vars(self.key.spec(self.target, list(map(self._row, each))))) for each in lists]

    def choose(self, old: Module | BuildError, built: list[Module | BuildError]) -> bool:
        """Takes the modules of `spec` and `candidate_specs`. Returns False if the current one is itself wrong."""
        self._checkers = list(map(Checker, self._hard_cases()[:3]))
        if isinstance(old, BuildError):
            return self._fail("the current rows", old)
        if not self._passes("the current rows", old, self._checkers):
            return False
        self._old, right = old, {}
        for group, module in zip(self._groups(), built, strict=True):
            if isinstance(module, BuildError):
                self._fail(f"the candidates with threads={group[0].threads}", module)
                continue
            for number, choice in enumerate(group):
                forced = module._replace(forced=len(group) - number)
                if self._passes(str(choice), forced, self._checkers[:1]):
                    right[choice] = forced
        previous = None
        for span in self.spans:
            previous = span.chosen = self._best(span, right, previous)
        return True

    def confirm(self, new: Module | BuildError) -> bool:
        """Checks the module of `spec`, and times it beside the old. Returns False if it gave up a choice."""
        changed = [span for span in self.spans if span.chosen != span.current]
        if isinstance(new, BuildError):
            self._fail("the chosen rows", new)
        if isinstance(new, BuildError) or (changed and not self._is_right(new, changed)):
            return self._give_up(changed)
        lost = []
        for span in self.spans:
            for size in dict.fromkeys([span.least, span.most]):
                times = self._race([self._old, new] if changed else [self._old], size)
                span.times[size] = [times[0], times[-1]]
            shares = [after / before for before, after in span.times.values()]
            if span in changed and (max(shares) > SAME or shares[-1] * SAME > 1):
                lost.append(span)
            elif max(shares) * WINS > 1:  # a kernel is compiled for the most threads that any of its rows has
                lost += [other for other in changed if self._symbol(other.chosen) == self._symbol(span.chosen)]
        return self._give_up(lost)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        """A shape that runs out of memory, say, should not cost the others their measurements."""
        try:
            yield
        except RuntimeError as error:
            self._fail("measuring", error)

    def _current(self) -> Steps:
        return [(row.most_rows, row.choice(self.target)) for row in self.key.variants(self.target)]

    def _best(self, span: Span, right: dict[Choice, Module], previous: Choice | None) -> Choice:
        timed = self._timed(span.most)
        before = self._time(self._old, timed)
        symbols = {self._symbol(choice) for _, choice in self.steps()}
        bars = {choice: WINS if self._symbol(choice) in symbols else WINS_AS_A_NEW_KERNEL for choice in right}

        def cost(choice: Choice, time: float) -> float:
            """Near ties go to the choice of the span below, for fewer rows."""
            return time / bars[choice] / (SAME if choice == previous else 1)

        times: dict[Choice, float] = {}
        firsts: dict[object, float] = {}
        for choice, module in right.items():
            family = choice.kernel, choice.lanes, choice.cluster
            if choice != span.current and firsts.get(family, 0) < before * TOO_SLOW:
                times[choice] = self._time(module, timed)
                firsts.setdefault(family, times[choice])
        faster = [choice for choice in times if times[choice] < before * bars[choice]]
        if not (finalists := sorted(faster, key=lambda choice: cost(choice, times[choice]))[:FINALISTS]):
            return span.current
        modules = [self._old, *map(right.__getitem__, finalists)]
        (low_before, *lows), (before, *highs) = self._race(modules, span.least), self._race(modules, span.most)
        winners = {
            choice: cost(choice, high)
            for choice, low, high in zip(finalists, lows, highs, strict=True)
            if high < before * bars[choice] and low <= low_before * SAME
        }
        return min(winners, key=winners.__getitem__, default=span.current)

    def _is_right(self, new: Module, changed: list[Span]) -> bool:
        """Large batches only repeat the hard rows, for which the old module has passed the reference."""
        sized = (Checker(self._hard(span.most), trusted=True) for span in changed)
        return self._passes("the chosen rows", new, self._checkers) and all(
            self._passes("the current rows", self._old, [checker]) and self._passes("the chosen rows", new, [checker])
            for checker in sized
        )

    def _passes(self, name: str, module: Module, checkers: list[Checker]) -> bool:
        with module.serving(self.key.operator):
            error = next(filter(None, (checker.failure(self.device) for checker in checkers)), None)
        return not error or self._fail(name, error)

    def _fail(self, name: str, error: object) -> bool:
        self.errors.append({"candidate": name, "error": str(error)})
        return False

    def _give_up(self, spans: list[Span]) -> bool:
        for span in spans:
            span.chosen = span.current
        return not spans

    def _race(self, modules: list[Module], size: int) -> list[float]:
        """They take turns, so that a drifting clock or a neighbour slows all alike."""
        timed = self._timed(size)
        rounds = [[self._time(module, timed) for module in modules] for _ in range(ROUNDS)]
        return [min(times) for times in zip(*rounds, strict=True)]

    def _timed(self, size: int) -> Timed:
        case = self.case.replace(tokens=size)
        return case.bind(case.inputs(self.device), case.outputs(self.device)), case.cycled(self.device)

    def _hard_cases(self) -> list[Case]:
        return self.case.hard_cases(self.case.op, self.key)

    def _hard(self, size: int) -> Case:
        return self._hard_cases()[0].resized(size)[0]

    def _time(self, module: Module, timed: Timed) -> float:
        with module.serving(self.key.operator):
            return self.case.timer(self.in_engine)(*timed)

    def _groups(self) -> list[list[Choice]]:
        """A module for each size of block, since that sets a kernel's shared memory and registers."""
        sizes = dict.fromkeys(choice.threads for choice in self.candidates)
        return [[choice for choice in self.candidates if choice.threads == threads] for threads in sizes]

    def _row(self, choice: Choice, most: int | None = None) -> Row:
        return Row(self.target.backend, **choice._asdict(), most_rows=most)

    def _symbol(self, choice: Choice) -> str:
        return self._row(choice).symbol
