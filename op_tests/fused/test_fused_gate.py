"""`gate`: its logits against a float64 product, and its picks against `route` on those logits."""

import functools

import pytest
import torch
from fused_support import modules_loaded_by, options_of, takes_its_module, thresholds
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    INF,
    NAN,
    assert_same_bits,
    is_untouched,
    poisoned,
    randint,
    randn,
    random_bits,
)

from aiter_lite import gate, route
from aiter_lite.ops.fused import projection
from aiter_lite.ops.fused import reference as reference_gate
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16


def layer(tokens, columns, depth, device, dtypes=(BF16, BF16)):
    hidden = randn(tokens, depth, dtype=dtypes[0], device=device, seed=1)
    return hidden, (randn(columns, depth, device=device, seed=2) / max(depth, 1) ** 0.5).to(dtypes[1])


def gated(hidden, weight, k, linear_bias=None, logits_dtype=FP32, **options):
    """Into the middle of poisoned buffers. The picks must be `route`'s for the logits, which are returned too."""
    tokens, width = hidden.shape[:-1].numel(), k + options.get("num_shared_experts", 0)
    buffers = [poisoned(tokens + 2, width + 2, dtype=dtype, device=hidden.device) for dtype in (FP32, torch.int64)]
    out = tuple(buffer[1:-1, 1:-1] for buffer in buffers)
    own = {"linear_bias": linear_bias, "logits_dtype": logits_dtype}
    weights, ids, logits = gate(hidden, weight, k, return_logits=True, out=out, **own, **options)
    assert (logits.shape, logits.dtype) == ((*hidden.shape[:-1], len(weight)), logits_dtype)
    assert all(is_untouched(buffer[[0, -1]]) and is_untouched(buffer[:, [0, -1]]) for buffer in buffers)
    assert_same_bits((weights, ids), route(logits.view(tokens, len(weight)), k, **options))
    return weights, ids, logits


def checked(hidden, weight, k, linear_bias=None, **options):
    results = gated(hidden, weight, k, linear_bias, **options)
    reference_gate.check_logits(hidden, weight, results[2], linear_bias)
    return results


def test_an_example(device):
    hidden = torch.tensor([[1.0, 2, 0, 0, 0, 0, 0, -1]], dtype=BF16, device=device)
    weight = torch.eye(8, dtype=BF16, device=device)[[0, 1, 7, 1]]
    linear_bias = torch.tensor([0.5, 0, 0, 0], device=device)
    weights, ids, logits = gate(hidden, weight, 2, linear_bias=linear_bias, renormalize=True, return_logits=True)
    assert (weights.tolist(), ids.tolist(), logits.tolist()) == ([[0.5, 0.5]], [[1, 3]], [[1.5, 2, -1, 2]])
    assert (weights.dtype, ids.dtype, logits.dtype) == (FP32, torch.int32, FP32)
    assert_same_bits(gate(hidden, weight, 2, linear_bias=linear_bias, renormalize=True), (weights, ids))


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, FP16), (FP32, FP32), (BF16, FP32), (FP32, FP16)], ids=str)
def test_whole_numbers_are_exact_on_both_sides_of_every_threshold(device, dtypes):
    weight, linear_bias = randint(-3, 4, 37, 328, device=device), randint(-9, 9, 37, device=device)
    operands = (weight.to(dtypes[1]), 4, linear_bias.to(dtypes[0]))
    bounds = thresholds(lambda: gated(weight[:1].to(dtypes[0]), *operands), device)
    for tokens in {1, 2, 8, 9, 16, 17, *(bound + more for bound in bounds for more in (0, 1))}:
        hidden = randint(-3, 4, tokens, 328, device=device, seed=tokens)
        logits = gated(hidden.to(dtypes[0]), *operands)[2]
        assert torch.equal(logits.double(), hidden.double() @ weight.double().T + linear_bias)
        assert takes_its_module(lambda: gated(hidden.to(dtypes[0]), *operands)) == (tokens <= max(bounds, default=0))  # noqa: B023


@pytest.mark.parametrize(
    ("kind", "experts", "k", "depth"),
    [
        ("plain", 8, 2, 4096),
        ("plain", 256, 8, 2048),
        ("softmax", 1023, 33, 264),
        ("grouped", 256, 8, 7168),
        ("shared", 64, 6, 520),
        ("hashed", 32, 6, 64),
        ("placed", 8, 2, 72),
        ("plain", 384, 8, 1032),
        ("plain", 1100, 4, 64),
    ],
)
@pytest.mark.parametrize("batches", [(1, 3), (70,)], ids=["few_tokens", "many_tokens"])
def test_each_kind_of_router(device, kind, experts, k, depth, batches):
    for tokens in batches:
        hidden, weight = layer(tokens, experts + (kind == "shared"), depth, device)
        options = options_of(kind, experts, k, tokens, device)
        weights, ids, logits = checked(hidden, weight, k, **options)
        if kind not in ("shared", "placed"):
            reference.check(logits, weights, ids, **options)


@pytest.mark.parametrize(("dtype", "logits_dtype"), [(BF16, BF16), (FP32, FP16)], ids=str)
def test_the_logits_are_rounded_before_they_are_routed(device, dtype, logits_dtype):
    hidden, weight = layer(3, 37, 328, device, (dtype, dtype))
    for linear_bias in (None, randn(37, dtype=dtype, device=device)):
        checked(hidden, weight, 4, linear_bias, logits_dtype=logits_dtype)
    weight.zero_()[:, 0] = 1
    weight[5, 1] = 2.0**-13  # too little to survive
    ids = gated(torch.ones_like(hidden), weight, 4, logits_dtype=logits_dtype)[1]
    assert ids[0].tolist() == [0, 1, 2, 3]
    assert gated(torch.ones_like(hidden), weight, 4)[1][0].tolist() == [5, 0, 1, 2]


@settings(max_examples=25)
@given(tokens=st.integers(0, 20), runs=st.integers(0, 600), odd=st.sampled_from([0, 0, 0, 1, 4]), fp32=st.booleans())
def test_any_hidden_size(device, tokens, runs, odd, fp32):
    checked(*layer(tokens, 37, 8 * runs + odd, device, (FP32, FP32) if fp32 else (BF16, BF16)), 4)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_any_bits_stay_in_their_row_and_column(device, dtype):
    hidden, weight = layer(4, 37, 328, device, (dtype, dtype))
    clean = gated(hidden, weight, 4)[2]
    hidden[1], hidden[2, 300] = random_bits(328, dtype=dtype, device=device), INF
    weight[36, 327], weight[7] = NAN, random_bits(328, dtype=dtype, device=device, seed=1)
    weights, ids, logits = gated(hidden, weight, 4)
    reference.check(logits, weights, ids)
    others = [column for column in range(36) if column != 7]
    assert torch.equal(logits[[0, 3]][:, others], clean[[0, 3]][:, others])
    assert logits[:, 36].isnan().all()
    assert torch.equal(logits[2, others], weight[others, 300].sign().float() * INF)


def test_few_tokens_get_the_same_bits_in_any_layout(device):
    wide, weight = layer(12, 37, 656, device)
    wide, packed = wide.view(2, 2, 3, 656), weight[:, :328].contiguous()
    linear_bias = randn(74, dtype=FP16, device=device)[::2]
    is_native = bool(thresholds(lambda: gated(wide[0, 0, :, :328], packed, 4), device))
    for hidden, rows in [
        (wide[0, 0, 0, :328], packed),
        (wide[0, :, :1, 8:336], weight[:, 16:344]),
        (wide[0, 0, :1, :328].expand(4, -1), packed),
        (wide[0, 0, :, 1:329], packed),
        (wide[0, 0, :, ::2], packed),
        (wide[:, :, 0, :328].transpose(0, 1), packed),
        (wide[0, 0, :, :328], weight[:, 4:332]),
        (wide[0, 0, :, :328], packed.T.contiguous().T),
        (wide[0, 0, :, :13], packed[:, :13]),
        (wide[0, 0, :, :202:2], packed[:, :101]),
    ]:
        logits = checked(hidden, rows, 4, linear_bias)[2]
        if is_native:
            copies = (each.clone(memory_format=torch.contiguous_format) for each in (hidden, rows))
            assert torch.equal(logits, gated(*copies, 4, linear_bias)[2])
            assert takes_its_module(functools.partial(gated, hidden, rows, 4))


def test_a_single_expert_whose_row_has_any_stride(device):
    hidden, weight = layer(3, 1, 65, device)
    checked(hidden[:, :64].contiguous(), weight[:, :64], 1)


def test_outputs_that_are_not_evenly_spaced(device):
    hidden, weight = layer(4, 37, 328, device)
    out = [poisoned(2, 3, 4, dtype=dtype, device=device)[:, :2] for dtype in (FP32, torch.int32)]
    results = gate(hidden.view(2, 2, -1), weight, 4, return_logits=True, out=out)
    assert all(
        torch.equal(got.flatten(0, 1), wanted) for got, wanted in zip(results, checked(hidden, weight, 4), strict=True)
    )


def test_a_row_gets_the_same_bits_in_any_batch_below_the_crossover(device):
    hidden, weight = layer(300, 37, 2048, device)
    most = max(thresholds(lambda: gated(hidden[:1], weight, 4), device), default=0)
    if not most:
        pytest.skip("it always takes torch's GEMM here")
    expected = checked(hidden[:most], weight, 4)[2]
    for row in (0, most // 2, most - 1):
        assert torch.equal(gated(hidden[row : row + 1], weight, 4)[2][0], expected[row])
    for tokens in range(2, most, 5):
        assert torch.equal(gated(hidden[:tokens], weight, 4)[2], expected[:tokens])
    assert torch.equal(gated(hidden[:most], weight, 4)[2], expected)


def test_slices_of_several_passes(device):
    hidden, weight = layer(2, 37, 16384, device)
    checked(hidden, weight, 4, randn(37, device=device))
    checked(hidden.view(2, 1, -1), weight.T.contiguous().T, 4)


def test_no_batch_size_or_hidden_size_needs_a_module_that_the_first_call_did_not_load(device):
    calls = [layer(tokens, 37, depth, device) for tokens, depth in [(1, 328), (3, 64), (2, 13), (300, 328), (0, 8)]]
    first, *others = (modules_loaded_by(functools.partial(gate, *operands, 4)) for operands in calls)
    assert all(modules == first for modules in others)


def test_no_partial_sum_is_read_that_was_not_written(device, monkeypatch):
    scratch = projection.scratch
    monkeypatch.setattr(projection, "scratch", lambda *arguments: scratch(*arguments).fill_(NAN))
    for depth in (8, 1032, 8200):
        checked(*layer(3, 37, depth, device), 4)


def test_parameters_are_accepted_and_autocast_changes_nothing(device):
    for tokens in (2, 200):
        hidden, weight = layer(tokens, 37, 328, device, (FP32, FP32))
        parameters = [torch.nn.Parameter(tensor) for tensor in (hidden, weight, randn(37, device=device))]
        expected = checked(*parameters[:2], 4, parameters[2])
        with torch.autocast(device.type, BF16):
            got = gated(*parameters[:2], 4, parameters[2])
        assert all(map(torch.equal, got, expected))
        assert not any(result.requires_grad for result in got)
