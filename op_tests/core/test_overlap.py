"""An output that has a byte in common with another tensor is refused, and one that only interleaves with it is not."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, randn, refuses
from tracing.test_compile import compiled, each_backend

from aiter_lite import gate, mask_logits, moe_sum, route, route_and_align, sample
from aiter_lite.core.overlap import share_memory

I32 = torch.int32
REFUSAL = "must have memory of its own"


def test_rows_that_are_shifted_by_one_are_refused(place):
    before = randn(3, 9, device=place)
    b = before.clone()
    with refuses(ValueError, f"out {REFUSAL}, got that of logits"):
        mask_logits(b[:2, :8], top_k=2, out=b[1:, :8])
    with refuses(ValueError, f"output {REFUSAL}, got that of input"):
        moe_sum(b.view(3, 3, 3)[:2], b.view(3, 3, 3)[1:, 0])
    with refuses(ValueError, f"out[1] {REFUSAL}, got that of temperature"):
        sample(before[:2], temperature=b[:2, 0], out=(torch.zeros(2, dtype=torch.int64, device=place), b[1:, 0]))
    assert torch.equal(b, before)


ROUTERS = {
    "route": lambda logits, out: route(logits, 2, out=out),
    "gate": lambda logits, out: gate(logits, torch.eye(8, device=logits.device), 2, out=out),
    "route_and_align": lambda logits, out: route_and_align(logits, 2, 4, out=out + route_and_align(logits, 2, 4)[2:]),
}


@pytest.mark.parametrize("router", ROUTERS)
def test_columns_of_one_buffer_must_be_apart(place, router):
    buffer = randn(5, 12, device=place)
    logits, weights, ids = buffer[:, :8], buffer[:, 8:10], buffer.view(I32)[:, 10:]
    with refuses(ValueError, f"out[0] {REFUSAL}, got that of out[1]"):
        ROUTERS[router](logits, (weights, buffer.view(I32)[:, 9:11]))
    with refuses(ValueError, f"out[0] {REFUSAL}"):
        ROUTERS[router](logits, (buffer[:, 7:9], ids))
    ROUTERS[router](logits, (weights, ids))
    assert_same_bits((weights, ids), route(logits.clone(), 2))


def test_a_graph_refuses_outputs_that_overlap(device):
    def call(logits, first_id):
        buffer = logits.new_zeros(len(logits), 4)
        return route(logits, 2, out=(buffer[:, :2], buffer.view(I32)[:, first_id : first_id + 2]))

    logits = randn(5, 8, device=device)
    assert_same_bits(compiled(lambda x: call(x, 2))(logits), route(logits, 2))
    with refuses(ValueError, f"weights {REFUSAL}, got that of ids"):
        compiled(lambda x: call(x, 1))(logits)
    with refuses(Exception, "values must have elements that do not overlap"):
        compiled(lambda x: mask_logits(x, top_k=2, out=x.new_zeros(8).expand_as(x)))(logits)


@each_backend
def test_a_graph_checks_the_sizes_that_it_runs_with(device, backend):
    def call(logits):
        buffer, rows = logits.new_zeros(16, 2), len(logits)
        return route(logits, 2, out=(buffer[:rows], buffer.view(I32)[4 : 4 + rows]))

    graph, logits = compiled(call, backend), randn(6, 8, device=device)
    assert_same_bits(graph(logits[:3]), route(logits[:3], 2))
    with refuses(ValueError, f"weights {REFUSAL}, got that of ids"):
        graph(logits)


def test_every_other_row_of_a_long_batch_is_quickly_found_apart():
    huge = torch.empty(2**40, 16, device="meta")
    assert not share_memory(huge[::2, :8], huge[1::4, 4:12])
    assert share_memory(huge[::2, :8], huge[2::4, 7:])


def places_of(view):
    return set(torch.arange(4096).as_strided(view.shape, view.stride(), view.storage_offset()).flatten().tolist())


@st.composite
def layouts(draw, shape):
    return shape, [draw(st.integers(0, 40)) for _ in shape], draw(st.integers(0, 60))


@st.composite
def layouts_of_a_sum(draw):
    rows, slots, columns = (draw(st.integers(1, 4)) for _ in range(3))
    output = ((rows, columns), (draw(st.integers(columns, 40)), 1), draw(st.integers(0, 60)))
    return draw(layouts((rows, slots, columns))), output


@pytest.mark.contract
@settings(max_examples=500)
@given(layouts_of_a_sum())
def test_a_call_is_refused_exactly_if_an_element_is_shared(device, both):
    buffer = randn(512, device=device)
    slots, output = (buffer.as_strided(*layout) for layout in both)
    if places_of(slots) & places_of(output):
        with refuses(ValueError, REFUSAL):
            moe_sum(slots, output)
    else:
        expected = slots.double().sum(1)
        moe_sum(slots, output)
        torch.testing.assert_close(output.double(), expected, rtol=0, atol=1e-5)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 8]), layouts((3, 2, 2)) | layouts((5,))), min_size=2, max_size=2))
def test_items_of_different_sizes_are_compared_by_the_byte(both):
    buffer, dtypes = torch.zeros(4096, dtype=torch.uint8), {1: torch.uint8, 2: torch.int16, 8: torch.int64}
    views = [buffer.view(dtypes[size]).as_strided(*layout) for size, layout in both]
    first, second = ({at * view.itemsize + i for at in places_of(view) for i in range(view.itemsize)} for view in views)
    assert share_memory(*views) == bool(first & second)
