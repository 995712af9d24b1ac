"""Tunes `gate` or `route_and_align`: up to how many rows one launch beats two steps."""

import itertools
import math
from typing import cast

import torch

from aiter_lite import capability, jit
from aiter_lite.choices import APART, FUSED
from aiter_lite.dispatch import Fusing
from aiter_lite.errors import BuildError
from aiter_lite.ops import module_align, module_topk
from aiter_lite.ops.module_fused import FEWEST_COLUMNS, TABLE_WEIGHTS
from aiter_lite.target import Target
from aiter_lite.tuned import Steps
from aiter_lite.tuning.judge import Judge
from aiter_lite.tuning.modules import Module
from aiter_lite.tuning.search import SAME, WINS, Search, Span
from aiter_lite.tuning.workloads import Workload


class Crossover(Search):
    def __init__(self, workload: Workload, target: Target, device: torch.device, sizes: list[int] | None) -> None:
        """It measures its own sizes, since only all of them together say where the crossover lies."""
        self._shape = cast(Fusing, workload.shape)
        self._listed = [row for row in self._shape.query().listed(target) if row.cluster == 1 or target.has_clusters]
        self._limit = max(row.most_rows or 0 for row in self._listed)
        self._most_before = self._shape.most_rows(target)
        # A table's rows are for a small weight, and `gate` shrinks them for a larger one. Spans count real tokens.
        weights = max(self._shape.query().num_experts, FEWEST_COLUMNS) * workload.called_with.get("hidden_size", 0)
        self._rows_per_token = max(weights / TABLE_WEIGHTS, 1)
        tokens = self._tokens(self._limit)
        super().__init__(workload, target, device, [*(n for n in workload.sizes if n < tokens), tokens or 1])
        self.candidates = [FUSED, APART] if tokens else [APART]

    def steps(self) -> Steps:
        return _fused_up_to(self._most())

    def spec(self) -> jit.Spec:
        return self._spec(self._most() or self._limit)

    def candidate_specs(self) -> list[jit.Spec]:
        return [self._spec(self._limit), *(step.spec(self.target) for step in self._shape.steps())]

    def choose(self, old: Module | BuildError, built: list[Module | BuildError]) -> bool:
        if error := next((each for each in (old, *built) if isinstance(each, BuildError)), None):
            return self._fail("the current rows", error)
        old, whole, *steps = cast(list[Module], [old, *built])
        self._steps = tuple(zip(steps, (module_topk, module_align), strict=False))
        self._old = self._plan(old, self._most())
        ways = {FUSED: self._plan(whole, self._limit), APART: self._plan(whole, 0)}
        sizes = [self.spans[-1].most]
        if not all(self._passes(str(way), module, self._judges_of(sizes)) for way, module in ways.items()):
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
        return self._passes("the chosen rows", new, self._judges_of([tokens or 1, tokens + 1]))

    def _give_up(self, spans: list[Span]) -> bool:
        """All or none, since there is one crossover."""
        return super()._give_up(self.spans if spans else [])

    def _judges_of(self, sizes: list[int]) -> list[Judge]:
        """New ones, which ask the reference: a GEMM does not round as `gate` does."""
        return [Judge(self.workload.hard(size)) for size in [1, *sizes]]

    def _most(self) -> int:
        """The `most_rows` of what is chosen so far."""
        tokens = max((span.most for span in self.spans if span.chosen == FUSED), default=0)
        unchanged = tokens == self._tokens(self._most_before)
        return self._most_before if unchanged else math.ceil(tokens * self._rows_per_token)

    def _tokens(self, most_rows: int) -> int:
        return int(most_rows / self._rows_per_token)

    def _spec(self, most: int) -> jit.Spec:
        return self._shape.spec(self.target, capability.cut(self._listed, most))

    def _plan(self, module: Module, most: int) -> Module:
        """As ops/module_fused.py keeps it."""
        return module._replace(run=(most, module.run), helpers=self._steps)


def _fused_up_to(most: int) -> Steps:
    return [(most, FUSED), (None, APART)] if most else [(None, APART)]
