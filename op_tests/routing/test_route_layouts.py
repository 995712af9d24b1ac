"""Any leading dimensions, strides and alignment give the bits of a packed copy."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, checked, hard_logits, needs_gpu, randn, routed

from aiter_lite import route

pytestmark = pytest.mark.contract


def view_of(values, order, offset, steps):
    """`values` in a buffer of 1e4, with its dimensions stored in `order` and `steps` apart."""
    strides, span = [0] * values.ndim, 1
    for dim in order:
        strides[dim] = span * steps[dim]
        span = strides[dim] * max(values.shape[dim], 1)
    return values.new_full([offset + span], 1e4).as_strided(values.shape, strides, offset).copy_(values)


@st.composite
def layouts(draw, dims):
    steps = st.lists(st.integers(1, 3), min_size=dims, max_size=dims)
    return draw(st.just(range(dims)[::-1]) | st.permutations(range(dims))), draw(st.integers(0, 9)), draw(steps)


@settings(max_examples=200)
@given(
    data=st.data(),
    leading=st.lists(st.integers(0, 5), max_size=4),
    shape=st.sampled_from([(128, 8, torch.bfloat16), (20, 3, torch.float32), (1100, 2, torch.float16)]),
    biased=st.booleans(),
    flat_padding=st.booleans(),
)
def test_any_layout(device, data, leading, shape, biased, flat_padding):
    experts, k, dtype = shape
    logits, bias = (
        randn(*leading, experts, dtype=dtype, device=device),
        randn(experts, device=device) if biased else None,
    )
    padding = randn([*leading], device=device) > 1
    expected = route(logits, k, bias=bias, is_padding=padding)
    assert expected[0].shape == expected[1].shape == (*leading, k)

    logits, bias, padding = (
        None if tensor is None else view_of(tensor, *data.draw(layouts(tensor.ndim)))
        for tensor in (logits, bias, padding.flatten() if flat_padding else padding)
    )
    assert_same_bits(routed(logits, k, bias=bias, is_padding=padding), expected)
    assert_same_bits(route(logits, k, bias=bias, is_padding=padding), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [([1, 0], 1, [1, 1]), ([0, 1], 0, [1, 1]), ([1, 0], 0, [1, 2])])
def test_many_rows_that_are_not_packed(device, dtype, layout):
    logits = hard_logits(256, dtype, device).repeat(25, 1)
    assert_same_bits(routed(view_of(logits, *layout), 8), checked(logits, 8))


def test_expanded_inputs(device):
    row = randn(1, 128, device=device)
    assert_same_bits(routed(row.expand(40, -1), 8), checked(row.repeat(40, 1), 8))
    assert_same_bits(routed(row.T.expand(-1, 128), 8), checked(row.T.repeat(1, 128), 8))


def test_permuted_outputs(device):
    logits = randn(3, 5, 128, device=device)
    out = tuple(
        torch.zeros(5, 3, 8, dtype=dtype, device=device).transpose(0, 1) for dtype in (torch.float32, torch.int64)
    )
    assert_same_bits(route(logits, 8, out=out), checked(logits, 8))


@pytest.mark.parametrize("strides", [(2**30 + 8, 1), (1, 2**24 + 2**20)])
def test_offsets_past_32_bits(device, strides):
    logits = randn(3, 128, dtype=torch.bfloat16, device=device)
    far_apart = torch.empty_strided(logits.shape, strides, dtype=logits.dtype, device=device).copy_(logits)
    assert_same_bits(routed(far_apart, 8), checked(logits, 8))


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_gpu)])
def test_more_than_2_to_the_31_logits(where):
    logits = torch.zeros(2**24 + 3, 128, dtype=torch.bfloat16, device=where)
    logits[-1, -1] = 10
    _, ids = route(logits, 1, score="sigmoid")
    assert ids[-1] == 127
    assert not ids[:-1].any()


@needs_gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_rows():
    logits = torch.zeros(2**31 + 3, 2, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 10
    weights, ids = route(logits, 1, score="sigmoid")
    assert ids[-1] == 1
    assert not ids[:-1].any()
    assert weights.min() == 0.5
