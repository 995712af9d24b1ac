"""The fused kernels in the default tier, which runs no contract test on a platform."""

import platforms
import pytest
import torch
from fused_support import takes_its_module
from platforms import emulated
from support import hard_logits, randint

from aiter_lite.ops.routing import reference
from fused import test_fused_gate, test_gate_and_align, test_route_and_align

pytestmark = pytest.mark.skipif(bool(emulated.missing()), reason=f"needs {emulated.missing()}")
CPU = torch.device("cpu")


def gate():
    hidden, weight = test_fused_gate.layer(3, 37, 2048, CPU)
    weights, ids, logits = test_fused_gate.checked(hidden, weight, 4)
    reference.check(logits, weights, ids)


def route_and_align(tokens=7):
    logits = hard_logits(8, torch.bfloat16)[:tokens]
    for expert_map in (None, randint(-1, 3, 8)):
        weights, ids, *_ = test_route_and_align.checked(logits, 2, 4, expert_map, renormalize=True)
        reference.check(logits, weights, ids, renormalize=True)


def gate_and_align():
    test_gate_and_align.checked(*test_fused_gate.layer(3, 8, 1032, CPU), 2, 4, renormalize=True)


@pytest.mark.parametrize("case", [gate, route_and_align, gate_and_align])
@pytest.mark.parametrize("name", ["wave64", "clusters"])
def test_the_kernels_as_they_are(monkeypatch, name, case):
    platforms.ALL[name].take_over(monkeypatch)
    assert takes_its_module(case)


def test_a_gate_whose_router_is_spread_over_a_block(monkeypatch):
    platforms.ALL["clusters"].take_over(monkeypatch)
    assert takes_its_module(lambda: test_fused_gate.test_each_kind_of_router(CPU, "grouped", 256, 8, 1032, [3]))


@pytest.mark.parametrize("tokens", [9, 32, 33, 64])
def test_route_and_align_in_clusters(monkeypatch, tokens):
    platforms.ALL["clusters"].take_over(monkeypatch)
    assert takes_its_module(lambda: route_and_align(tokens))


@pytest.mark.parametrize(("name", "tokens"), [("wave64", 7), ("clusters", 4), ("clusters", 13), ("clusters", 64)])
def test_route_and_align_on_both_sides_of_a_full_block(monkeypatch, name, tokens):
    platforms.ALL[name].take_over(monkeypatch)
    assert takes_its_module(lambda: test_route_and_align.test_both_sides_of_a_full_block(CPU, tokens))
