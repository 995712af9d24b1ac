"""Serves a model of the table through each entry point: `python op_tests/serve_model.py deepseek-v3 cuda`.

With AITER_LITE_NO_JIT=1 it shows that a prebuilt folder is complete, and that its modules give right results.
"""

import sys

import torch
from adapter_support import every_third, hash_inputs, router_outputs, small_bias
from support import randn, routed

import aiter_lite as aiter
from aiter_lite.compat import infiniops, sglang, vllm
from aiter_lite.core import models
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.fused import reference as reference_gate
from aiter_lite.ops.routing import reference
from aiter_lite.ops.sampling import reference as reference_sampling
from aiter_lite.ops.sparse import reference as reference_sparse

TOKENS = 37


def serve(model, device):
    """Yields a check after each call, so that the calls can also be made without modules."""
    bias = small_bias(model.num_experts, device) if model.bias else None
    yield from _gates(model, bias, device)
    yield from _fused_in_engines(model, bias, device)
    for dtype in (torch.bfloat16, torch.float32):
        logits = randn(TOKENS, model.num_experts, dtype=dtype, device=device)
        yield from _native(model, logits, bias)
        yield from _adapters(model, logits, bias)
        yield from _own_steps(model, logits, bias)
        yield from _route_and_align(model, logits, bias)
        yield from _placed(model, logits, bias)
        yield from _around_the_experts(model, dtype, device)
        yield from _vocabulary(randn(3, model.vocab or 1000, dtype=dtype, device=device))
        if model.sparse_attention:
            scores, lengths = randn(3, 5000, dtype=dtype, device=device), torch.tensor([5000, 9, 700], device=device)
            yield _equal(aiter.ragged_topk(scores, 512, lengths), reference_sparse.ragged_topk(scores, 512, lengths))


def _options(model, bias):
    names = ("score", "renormalize", "scale", "num_groups", "topk_groups")
    return {name: getattr(model, name) for name in names} | {"bias": bias}


def _check(logits, outputs, is_padding=None, num_valid=TOKENS, **options):
    real = torch.arange(TOKENS, device=logits.device) < num_valid if is_padding is None else ~is_padding
    if "token_ids" in options:
        options["token_ids"] = options["token_ids"][real]

    def check():
        weights, ids = outputs[0], outputs[1].long().int()
        reference.check(logits[real], weights[real], ids[real], **options)
        assert (ids[~real] == -1).all()
        assert not weights[~real].any()

    return check


def _paddings(device):
    return [{}, {"is_padding": every_third(TOKENS, device)}, {"num_valid": torch.tensor(20, device=device)}]


def _native(model, logits, bias):
    options = _options(model, bias)
    for padding in _paddings(logits.device):
        for ids in (torch.int32, torch.uint32, torch.int64):
            yield _check(logits, routed(logits, model.k, ids, **options, **padding), **options, **padding)
        router = aiter.Router(model.num_experts, model.k, **options)
        yield _check(logits, router(logits, **padding), **options, **padding)
    if model.score == "sigmoid" and bias is None:  # as SGLang's operator calls it
        options["bias"] = torch.zeros(model.num_experts, device=logits.device)
        yield _check(logits, aiter.route(logits, model.k, **options), **options)


def _adapters(model, x, bias):
    k, score, renorm, scale = model.k, model.score, model.renormalize, model.scale
    groups = (model.num_groups, model.topk_groups)
    calls = []
    if groups == (1, 1):
        calls += [lambda w, i, s: aiter.topk_gating(w, i, x, bias, renorm, scale, score)]
    if score == "softmax":
        calls += [
            lambda w, i, s: aiter.topk_softmax(w, i, s, x, renorm),
            lambda w, i, s: aiter.grouped_topk(x, w, i, *groups, renorm),
            lambda w, i, s: vllm.topk_softmax(w, i, s, x, renorm),
            lambda w, i, s: sglang.topk_softmax(w, i, x, renorm),
            lambda w, i, s: infiniops.topk_softmax(x, None, None, renorm, w, i, s),
            lambda w, i, s: infiniops.topksoftmax_infinilm(x, k, renorm, w, i),
        ]
    elif score == "sqrtsoftplus":
        calls += [lambda w, i, s: vllm.topk_hash_softplus_sqrt(w, i, s, x, renorm, scale, bias)]
    elif bias is None:
        calls += [lambda w, i, s: aiter.topk_sigmoid(w, i, x), lambda *_: vllm.llama4_routing(x, x, k, False)]
    else:
        calls += [
            lambda w, i, s: aiter.biased_grouped_topk(x, bias, w, i, *groups, renorm, scale),
            lambda *_: vllm.grouped_topk(x, *groups, k, renorm, scale, bias, 1),
        ]
    if score == "sigmoid" and groups == (1, 1):
        calls += [lambda w, i, s: vllm.topk_sigmoid(w, i, s, x, renorm, bias, scale)]
    calls += [lambda *_: sglang.moe_fused_gate(x, bias, k, score, 0, renorm, scale, True, 0.0, *groups)]
    for call in calls:
        outputs = router_outputs(x, k)
        yield _check(x, call(*outputs) or outputs, **_options(model, bias))


def _own_steps(model, x, bias):
    k, device, options = model.k, x.device, _options(model, bias)
    groups = (model.num_groups, model.topk_groups)
    if model.bias:
        cast = options | {"bias": bias.bfloat16()}
        yield _check(x, aiter.route(x, k, **cast), **cast)
    if model.bias and model.score == "sigmoid":
        scores = x.float().sigmoid()
        outputs = vllm.grouped_topk(scores, *groups, k, model.renormalize, model.scale, bias, 0)
        yield _check(scores, outputs, **options | {"score": "identity"})
    for padding in _paddings(device)[::2]:
        if model.hashed:
            tokens, table = hash_inputs(TOKENS, model.num_experts, k, device)
            hashed = options | padding | {"bias": None, "hash_table": table, "token_ids": tokens}
            yield _check(x, aiter.route(x, k, **hashed), **hashed)
        if model.gated_shared:
            wide, gated = torch.cat([x, x[:, :1]], 1), options | padding | {"num_shared_experts": 1}
            yield _check(wide, aiter.route(wide, k, **gated), **gated)
        if shared := model.fused_shared:
            weighted = options | padding | {"num_shared_experts": shared, "shared_weight": 1.0}
            yield _check(x, aiter.route(x, k, **weighted), **weighted)
            arguments = (k + shared, model.score, shared, model.renormalize, model.scale, True, 0.0, *groups)
            outputs = sglang.moe_fused_gate(x, bias, *arguments, num_token_non_padded=padding.get("num_valid"))
            yield _check(x, [output[:, :k] for output in outputs], **options, **padding)
    if model.gated_shared:
        weights, (_, ids, sources) = router_outputs(x, k + 1)[0], router_outputs(x, k)
        aiter.topk_softmax(weights, ids, sources, wide, model.renormalize, 1)
        yield _check(x, (weights[:, :k], ids), **options)


def _equal(got, expected):
    return lambda: torch.testing.assert_close(got, expected, rtol=0, atol=0)


def _gates(model, bias, device):
    """The default, with a weight of either dtype, and the call of a model of transformers that is cast whole."""
    hidden = randn(TOKENS, 64, dtype=torch.bfloat16, device=device, seed=1)
    weight = randn(model.num_experts, 64, device=device, seed=2) / 8
    yield from _gate(model, hidden, weight, bias)
    yield from _gate(model, hidden, weight.bfloat16(), bias)
    if model.bias:
        yield from _gate(model, hidden, weight.bfloat16(), bias.bfloat16())
    else:
        yield from _gate(model, hidden, weight.bfloat16(), None, logits_dtype=torch.bfloat16)


def _gate(model, hidden, weight, bias, **own):
    *outputs, logits = aiter.gate(hidden, weight, model.k, return_logits=True, **own, **_options(model, bias))
    yield _check(logits, outputs, **_options(model, bias))
    yield lambda: reference_gate.check_logits(hidden, weight, logits)


def _fused_in_engines(model, bias, device):
    """Each form that the plugins fuse, as a layer of an engine comes to call it."""
    bf16, fp32, shared = torch.bfloat16, torch.float32, {"num_shared_experts": 1, "shared_weight": 1.0}
    forms = [(bf16, bf16, {}), (fp32, bf16, {}), (fp32, fp32, {})]
    hidden = randn(TOKENS, 64, dtype=bf16, device=device, seed=1)
    for logits_dtype, dtype, own in forms + [(fp32, bf16, shared)] * (model.bias and model.fused_shared == 1):
        weight, options = (
            randn(model.num_experts, 64, dtype=dtype, device=device, seed=2) / 8,
            _options(model, bias) | own,
        )
        fused = {"logits_dtype": logits_dtype, "return_logits": True, **options}
        *picks, logits = aiter.gate(hidden, weight, model.k, **fused)
        yield _check(logits, picks, **options)
        expected = aiter.route_and_align(logits, model.k, 16, **options)
        yield _equal(aiter.gate(hidden, weight, model.k, block_size=16, **fused)[3:], expected[2:])


def _placed(model, x, bias):
    """Each expert has moved up by one."""
    replicas = torch.arange(1, model.num_experts + 1, device=x.device)[:, None]
    placement = aiter.Placement(replicas, torch.ones_like(replicas[:, 0]), model.num_experts + 1)
    for padding in _paddings(x.device)[::2]:
        weights, ids = aiter.route(x, model.k, placement=placement, **_options(model, bias), **padding)
        yield _check(x, (weights, (ids - 1).clamp(min=-1)), **_options(model, bias), **padding)


def _route_and_align(model, x, bias):
    outputs = aiter.route_and_align(x, model.k, 16, **_options(model, bias))
    yield _check(x, outputs, **_options(model, bias))
    yield lambda: _equal(outputs[2:], reference_align.moe_align(outputs[1], model.num_experts, 16))()


def _around_the_experts(model, dtype, device):
    ids = randn(TOKENS, model.num_experts, device=device).topk(model.k).indices
    for experts in (
        model.num_experts + model.fused_shared + model.gated_shared,
        model.num_experts,
        model.num_experts // 8,
    ):
        yield _equal(aiter.moe_align(ids, experts, 16), reference_align.moe_align(ids, experts, 16))
    slots = randn(TOKENS, model.k, 64, dtype=dtype, device=device)
    aiter.moe_sum(slots, output := torch.full_like(slots[:, 0], torch.nan))
    yield _equal(output, reference_align.moe_sum(slots))


def _vocabulary(logits):
    values, ids = aiter.topk(logits, 50)
    yield lambda: reference_sampling.check_topk(logits, values, ids)
    best = reference_sampling.ranked(logits)[1]
    yield _equal(aiter.sample(logits, top_k=1, top_p=0.9)[0].tolist(), best[:, 0].tolist())
    yield _equal(aiter.top_k_sampling(logits, 1)[1].flatten().tolist(), best[:, 0].tolist())
    greedy = {"temperature": 0.0, "penalties": aiter.Penalties()}
    yield _equal(aiter.sample(logits, **greedy)[0].tolist(), best[:, 0].tolist())
    yield _equal(aiter.verify(logits[:, None], ids[:, :0], **greedy)[0].tolist(), best[:, :1].tolist())
    yield _equal(aiter.token_logprobs(logits, ids[:, 0], 4)[0][:, 1:].tolist(), best[:, :4].tolist())
    kept = aiter.mask_logits(logits.clone(), top_k=50).gather(1, best[:, :50])
    yield _equal(kept, logits.gather(1, best[:, :50]))


if __name__ == "__main__":
    *names, device_name = sys.argv[1:]
    for name in models.table() if names == ["all"] else names:
        checks = [check() for check in serve(models.table()[name], torch.device(device_name))]
        print(f"{name}: {len(checks)} calls are right")
