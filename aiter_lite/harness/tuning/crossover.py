"""Tunes a fused operator: up to how many rows one launch beats its steps."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch

from aiter_lite import jit
from aiter_lite.core import capability, dispatch
from aiter_lite.core.choices import APART, FUSED
from aiter_lite.core.errors import BuildError
from aiter_lite.core.key import Key
from aiter_lite.core.target import Target
from aiter_lite.core.tuned import Steps
from aiter_lite.harness.case import Case
from aiter_lite.harness.tuning.checker import Checker
from aiter_lite.harness.tuning.modules import Module
from aiter_lite.harness.tuning.search import SAME, WINS, Search, Span


class Crossover(Search):
    def __init__(
        self, case: Case, target: Target, device: torch.device, sizes: Sequence[int] | None, in_engine: bool = False
    ) -> None:
        """It measures its own sizes, since only all of them together say where the crossover lies."""
        self._listed = capability.listed(case.key, target)
        self._limit = max(row.most_rows or 0 for row in self._listed)
        self._most_before, self._rows_per_token = case.key.max_rows(target), case.rows_per_token
        tokens = self._tokens(self._limit)  # spans count real tokens
        own_sizes = [*(n for n in case.key.operator.tunables.sizes if n < tokens), tokens or 1]
        super().__init__(case, target, device, own_sizes, in_engine)
        self.candidates = [FUSED, APART] if tokens else [APART]

    def steps(self) -> Steps:
        return _fused_up_to(self._most())

    def spec(self) -> jit.Spec:
        return self._spec(self._most() or self._limit)

    def candidate_specs(self) -> list[jit.Spec]:
        return [self._spec(self._limit), *(part.spec(self.target) for part in self._parts())]

    def choose(self, old: Module | BuildError, built: list[Module | BuildError]) -> bool:
        if error := next((each for each in (old, *built) if isinstance(each, BuildError)), None):
            return self._fail("the current rows", error)
        old, whole, *parts = cast(list[Module], [old, *built])
        natives = {key: part.run for key, part in zip(self._parts(), parts, strict=True)}
        self._steps = [self._step(step, natives) for step in self.key.steps()]
        self._old = self._plan(old, self._most())
        ways = {FUSED: self._plan(whole, self._limit), APART: self._plan(whole, 0)}
        sizes = [self.spans[-1].most]
        if not all(self._passes(str(way), module, self._checkers_of(sizes)) for way, module in ways.items()):
            return False

        def other_way_wins(span: Span) -> bool:
            pair = [ways[span.current], ways[APART if span.current == FUSED else FUSED]]
            low, high = self._race(pair, span.least), self._race(pair, span.most)
            return high[1] < high[0] * WINS and low[1] <= low[0] * SAME

        # The crossover moves down span by span, or else up.
        fused, apart = ([span for span in self.spans if span.current == way] for way in ways)
        lowered = list(itertools.takewhile(other_way_wins, reversed(fused)))
        for span in lowered or itertools.takewhile(other_way_wins, apart):
            span.chosen = APART if lowered else FUSED
        return True

    def confirm(self, new: Module | BuildError) -> bool:
        return super().confirm(new if isinstance(new, BuildError) else self._plan(new, self._most()))

    def _current(self) -> Steps:
        return _fused_up_to(self._tokens(self._most_before))

    def _is_right(self, new: Module, changed: list[Span]) -> bool:
        tokens = self._tokens(self._most())
        return self._passes("the chosen rows", new, self._checkers_of([tokens or 1, tokens + 1]))

    def _give_up(self, spans: list[Span]) -> bool:
        """All or none, since there is one crossover."""
        return super()._give_up(self.spans if spans else [])

    def _checkers_of(self, sizes: list[int]) -> list[Checker]:
        """New ones, which ask the reference: a GEMM does not round as `gate` does."""
        return [Checker(self._hard(size)) for size in [1, *sizes]]

    def _most(self) -> int:
        """The `most_rows` of what is chosen so far."""
        tokens = max((span.most for span in self.spans if span.chosen == FUSED), default=0)
        unchanged = tokens == self._tokens(self._most_before)
        return self._most_before if unchanged else math.ceil(tokens * self._rows_per_token)

    def _tokens(self, most_rows: int) -> int:
        return int(most_rows / self._rows_per_token)

    def _spec(self, most: int) -> jit.Spec:
        return self.key.spec(self.target, capability.cut(self._listed, most))

    def _parts(self) -> list[Key]:
        return [part for step in self.key.steps() for part in step.modules(self.target)]

    def _step(self, key: Key, natives: dict[Key, dispatch.Module]) -> dispatch.Module:
        """A step may itself be fused."""
        if not key.operator.compose:
            return natives[key]
        steps = [self._step(step, natives) for step in key.steps()]
        return key.operator.compose(key, self.target, key.max_rows(self.target), natives.get(key), *steps)

    def _plan(self, module: Module, most: int) -> Module:
        assert self.key.operator.compose
        return module._replace(run=self.key.operator.compose(self.key, self.target, most, module.run, *self._steps))


def _fused_up_to(most: int) -> Steps:
    return [(most, FUSED), (None, APART)] if most else [(None, APART)]
