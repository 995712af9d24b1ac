"""A write to a tensor that autograd knows gives the right gradient or torch's own error."""

import inspect

import pytest
import torch
from support import INF, randn, refuses
from torch.autograd import forward_ad

from aiter_lite import gate, mask_logits, moe_align, moe_sum, route_and_align, sample
from tracing.test_compile import EXPERTS, I32, K, compiled, routing
from tracing.test_compile_operators import CASES, inputs_of, name_of, written_tensors

MODIFIED = "modified by an inplace operation"
WRITTEN = set(written_tensors(1))


@pytest.fixture(params=["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def run(request):
    return lambda function: function if request.param == "eager" else compiled(function, request.param)


def test_masking_a_saved_tensor_raises_in_the_backward_pass(place):
    x = randn(2, 100, device=place).requires_grad_()
    y = x.exp()
    loss = y.sum()
    mask_logits(y, top_k=1, out=y)
    with refuses(RuntimeError, MODIFIED):
        loss.backward()


def test_routing_into_saved_ids_raises_in_the_backward_pass(place, run):
    experts, logits = randn(EXPERTS, device=place).requires_grad_(), randn(7, EXPERTS, device=place)
    out = routing(logits, index_dtype=torch.int64)
    loss = experts[out[1]].sum()
    run(lambda *out: routing(-logits, out=out))(*out)
    with refuses(RuntimeError, MODIFIED):
        loss.backward()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "operator", [each for each, case in CASES.items() if WRITTEN & set(inspect.signature(case).parameters)], ids=name_of
)
def test_every_output_gets_a_new_version_and_no_input_does(device, operator):
    case = CASES[operator]
    inputs = dict(zip(inspect.signature(case).parameters, inputs_of(case, 7, device), strict=True))
    before = {name: tensor._version for name, tensor in inputs.items()}
    case(**inputs)
    assert {name for name, tensor in inputs.items() if tensor._version > before[name]} == WRITTEN & set(inputs)


@pytest.mark.parametrize("rows", [1, 100])  # one launch on a GPU, and two steps
def test_the_fused_operators_and_moe_align_announce_their_outputs(place, rows):
    logits = randn(rows, EXPERTS, device=place)
    out = route_and_align(logits, K, 4, renormalize=True)
    calls = [
        (out, lambda: route_and_align(logits, K, 4, renormalize=True, out=out)),
        (out[:2], lambda: gate(logits, torch.eye(EXPERTS, device=place), K, renormalize=True, out=out[:2])),
        (out[2:], lambda: moe_align(out[1], EXPERTS, 4, out=out[2:])),
    ]
    for written, call in calls:
        before = [tensor._version for tensor in written]
        call()
        assert all(tensor._version > version for tensor, version in zip(written, before, strict=True))


@pytest.mark.parametrize("in_place", [False, True])
def test_the_gradient_of_masked_logits_reaches_those_that_stayed(device, run, in_place):
    def loss_of(x, other):
        logits = x * 2
        out = logits if in_place else other * 3
        return mask_logits(logits, top_k=3, out=out).where(out > -INF, 0.0).sum() + out.clamp(min=-9).sum()

    x, other = (randn(7, 100, device=device, seed=seed).requires_grad_() for seed in (0, 1))
    run(loss_of)(x, other).backward()
    assert torch.equal(x.grad, torch.zeros_like(x).scatter(1, x.topk(3).indices, 4.0))
    assert other.grad is None or not other.grad.any()


def test_no_gradient_reaches_what_was_overwritten(device, run):
    def loss_of(x):
        buffer, logits = x * 2, randn_logits.clone()
        routing(logits, out=(buffer[:, :K], torch.empty(7, K, dtype=I32, device=device)))
        sample(logits, seed=1, out=(torch.empty(7, dtype=torch.int64, device=device), buffer[:, K]))
        moe_sum(logits[:, :, None], buffer[:, K + 1 : K + 2])
        return buffer.sum()

    x, randn_logits = randn(7, K + 3, device=device).requires_grad_(), randn(7, EXPERTS, device=device)
    run(loss_of)(x).backward()
    assert x.grad.tolist() == [[0, 0, 0, 0, 2]] * 7


def test_forward_mode_tangents_are_overwritten_too(device):
    logits = randn(7, EXPERTS, device=device)
    with forward_ad.dual_level():
        weights, masked = (
            forward_ad.make_dual(each.clone(), torch.ones_like(each)) for each in (logits[:, :K], logits)
        )
        routing(logits, out=(weights, torch.empty(7, K, dtype=I32, device=device)))
        mask_logits(masked, top_k=3, out=masked)
        assert not forward_ad.unpack_dual(weights).tangent.any()
        assert torch.equal(forward_ad.unpack_dual(masked).tangent, masked.isfinite().float())


def test_a_leaf_may_be_written_whole_or_in_part(place):
    logits, leaf = randn(7, EXPERTS, device=place), torch.zeros(7, K + 1, device=place, requires_grad=True)
    weights, ids = routing(logits)
    routing(logits, out=(leaf[:, :K], ids))
    assert torch.equal(leaf[:, :K], weights)
    mask_logits(leaf, top_k=1, out=leaf)
    assert leaf.is_leaf
    assert leaf.isneginf().sum() == 7 * K


def test_outputs_may_come_from_inference_mode(place):
    logits = randn(7, EXPERTS, device=place)
    with torch.inference_mode():
        out = routing(-logits)
    routing(logits, out=out)
    assert torch.equal(out[1], routing(logits)[1])
