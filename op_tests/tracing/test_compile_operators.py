"""Every public operator in a compiled graph. A case's parameters name the tensors that it needs."""

import inspect

import pytest
import torch
from adapter_support import every_third, hash_inputs, small_bias
from support import poisoned, randint, randn

import aiter_lite
from aiter_lite.compat import infiniops, sglang, vllm
from tracing.test_compile import (
    EXPERTS,
    F32,
    I32,
    I64,
    K,
    assert_identical,
    assert_one_graph_acts_as_eager,
    compiled,
    each_backend,
    forget_modules,
)

BLOCK, HIDDEN, VOCABULARY = 4, 24, 100
ROUTER = aiter_lite.Router(EXPERTS, K, score="sigmoid", renormalize=True, scale=2.5, num_groups=4, topk_groups=2)


def placed_calls(placement, logits, hidden, projection):
    """Each adds to the load that the one before it left, and a copy of that keeps its values."""
    options = {"num_shared_experts": 1, "shared_weight": 0.5, "placement": placement}
    return (
        aiter_lite.route(logits, K, **options),
        placement.load.clone(),
        aiter_lite.route_and_align(logits, K, BLOCK, **options),
        aiter_lite.gate(hidden, projection, K, block_size=BLOCK, **options),
    )


# Cases share their options where they can, since each new set builds a module.
CASES = {
    aiter_lite.route: lambda logits, padding: aiter_lite.route(
        logits, K, renormalize=True, scale=1.5, is_padding=padding, index_dtype=I64
    ),
    aiter_lite.Router: lambda logits, weights, ids: ROUTER(logits, out=(weights, ids)),
    aiter_lite.gate: lambda hidden, projection, bias, padding: aiter_lite.gate(
        hidden, projection, K, linear_bias=bias, return_logits=True, renormalize=True, is_padding=padding
    ),
    aiter_lite.route_and_align: lambda logits, expert_map: aiter_lite.route_and_align(
        logits, K, BLOCK, expert_map=expert_map, renormalize=True
    ),
    aiter_lite.Placement: lambda logits, hidden, projection, replicas, replica_counts, load, padding: placed_calls(
        aiter_lite.Placement(replicas, replica_counts, EXPERTS + 2, load, padding[0]), logits, hidden, projection
    ),
    aiter_lite.topk_softmax: lambda weights, ids, sources, logits: aiter_lite.topk_softmax(
        weights, ids, sources, logits, True
    ),
    aiter_lite.topk_sigmoid: lambda weights, ids, logits: aiter_lite.topk_sigmoid(weights, ids, logits),
    aiter_lite.topk_gating: lambda weights, ids, logits: aiter_lite.topk_gating(
        weights, ids, logits, None, False, 2.5, "sigmoid"
    ),
    aiter_lite.grouped_topk: lambda logits, weights, ids: aiter_lite.grouped_topk(
        logits, weights, ids, 4, 2, True, False
    ),
    aiter_lite.biased_grouped_topk: lambda logits, bias, weights, ids: aiter_lite.biased_grouped_topk(
        logits, bias, weights, ids, 4, 2, True, 2.5
    ),
    aiter_lite.topk_softmax_asm: lambda weights, ids, sources, logits: aiter_lite.topk_softmax_asm(
        weights, ids, sources, logits, True
    ),
    aiter_lite.biased_grouped_topk_hip: lambda logits, bias, weights, ids: aiter_lite.biased_grouped_topk_hip(
        logits, bias, weights, ids, 4, 2, True, 2.5
    ),
    aiter_lite.moe_fused_gate: lambda logits, bias, weights, ids: aiter_lite.moe_fused_gate(
        logits, bias, weights, ids, 4, 2, K, 0, 2.5
    ),
    aiter_lite.moe_align: lambda picks, expert_map: (
        aiter_lite.moe_align(picks, EXPERTS, BLOCK, expert_map=expert_map),
        aiter_lite.moe_align(picks, EXPERTS, BLOCK, return_positions=True),
    ),
    aiter_lite.fused_topk: lambda hidden, logits: aiter_lite.fused_topk(hidden, logits, K, True),
    aiter_lite.moe_align_block_size: lambda picks, sorted_ids, block_experts, block_counts, total: (
        aiter_lite.moe_align_block_size(picks, EXPERTS, BLOCK, sorted_ids, block_experts, block_counts, total)
    ),
    aiter_lite.moe_sorting: lambda picks, biases, expert_map, num_valid: aiter_lite.moe_sorting(
        picks, biases, EXPERTS, HIDDEN, F32, BLOCK, expert_map.int() % 2, num_valid.int()
    ),
    aiter_lite.moe_sorting_fwd: lambda picks, biases, sorted_ids, sorted_weights, block_experts, totals, sums: (
        aiter_lite.moe_sorting_fwd(
            picks, biases, sorted_ids, sorted_weights, block_experts, totals, sums, EXPERTS, BLOCK
        )
    ),
    aiter_lite.moe_sum: lambda slots, sums, picks, expert_map, hidden, biases: (
        aiter_lite.moe_sum(slots, sums, picks, expert_map),
        aiter_lite.moe_sum(hidden, sums, weights=biases, positions=picks, addend=sums),
        aiter_lite.moe_sum(hidden, weights=biases, positions=picks),
    ),
    aiter_lite.topk: lambda vocab: aiter_lite.topk(vocab, 5, largest=False),
    aiter_lite.sample: lambda vocab, shares, counts, seeds, tokens, logprobs: aiter_lite.sample(
        vocab, temperature=shares, top_k=counts, top_p=0.9, min_p=0.01, seed=seeds, offset=3, out=(tokens, logprobs)
    ),
    aiter_lite.mask_logits: lambda vocab, shares: aiter_lite.mask_logits(vocab, top_k=9, top_p=shares, min_p=0.2),
    aiter_lite.top_k_sampling: lambda vocab: aiter_lite.top_k_sampling(vocab),
    aiter_lite.LogitBias: lambda vocab, picks, biases, counts, words, tokens: aiter_lite.sample(
        vocab, logit_bias=aiter_lite.LogitBias(picks, biases, counts), bitmask=words, seed=2**64 - 1, out=(tokens, None)
    ),
    aiter_lite.Penalties: lambda vocab, seen, words, shares, unsigned_seeds, order, counts: aiter_lite.sample(
        vocab,
        penalties=aiter_lite.Penalties(seen, words, 1.5, shares, 0.5),
        top_k=None,
        top_p=shares,
        seed=unsigned_seeds,
        offset=counts,
        slots=order,
        order="sglang",
    ),
    aiter_lite.sampling_probs: lambda vocab, shares, words, order: aiter_lite.sampling_probs(
        vocab, temperature=shares, top_k=9, bitmask=words, bitmask_rows=order
    ),
    aiter_lite.token_logprobs: lambda vocab, counts, shares: aiter_lite.token_logprobs(
        vocab, counts, 5, temperature=shares
    ),
    aiter_lite.verify: lambda targets, picks, draft_probs, vocab, counts, shares, starts: (
        aiter_lite.verify(targets, picks, draft_probs=draft_probs, temperature=shares, top_k=counts),
        aiter_lite.verify(vocab, vocab.argmax(-1), row_starts=starts, max_drafts=2, seed=5, offset=counts),
    ),
    aiter_lite.greedy_sample: lambda tokens, vocab: aiter_lite.greedy_sample(tokens, vocab),
    aiter_lite.random_sample: lambda tokens, vocab, shares: aiter_lite.random_sample(tokens, vocab, shares),
    aiter_lite.mixed_sample: lambda tokens, vocab, shares: aiter_lite.mixed_sample(tokens, vocab, shares),
    aiter_lite.top_k_renorm_probs: lambda probs, counts: aiter_lite.top_k_renorm_probs(probs, counts, 0),
    aiter_lite.top_p_sampling_from_probs: lambda probs, order: aiter_lite.top_p_sampling_from_probs(
        probs, order, None, 0.9
    ),
    aiter_lite.top_k_top_p_sampling_from_probs: lambda probs, shares: aiter_lite.top_k_top_p_sampling_from_probs(
        probs, None, None, 9, shares, 0.0
    ),
    aiter_lite.ragged_topk: lambda vocab, counts, order, picks, ids: (
        aiter_lite.ragged_topk(vocab, 9, starts=order, ends=counts, offsets=counts),
        aiter_lite.ragged_topk(vocab, K, counts, page_table=picks, page_size=4, table_rows=order, out=ids),
    ),
    aiter_lite.topk_plain: lambda vocab, ids: aiter_lite.topk_plain(vocab, ids, None, K, False),
    aiter_lite.top_k_per_row_prefill: lambda vocab, order, counts, ids: aiter_lite.top_k_per_row_prefill(
        vocab, order, counts, ids, None, len(vocab), *vocab.stride(), K
    ),
    aiter_lite.top_k_per_row_decode: lambda vocab, counts, ids: aiter_lite.top_k_per_row_decode(
        vocab, 1, counts, ids, len(vocab), *vocab.stride(), K
    ),
    infiniops.topk_softmax: lambda logits, padding, weights, ids, sources: infiniops.topk_softmax(
        logits, None, padding, True, weights, ids, sources
    ),
    infiniops.topk_sigmoid: lambda logits, padding, weights, ids, sources: infiniops.topk_sigmoid(
        logits, None, padding, False, 2.5, weights, ids, sources
    ),
    infiniops.topksoftmax_infinilm: lambda logits, weights, ids: infiniops.topksoftmax_infinilm(
        logits, K, True, weights, ids
    ),
    sglang.topk_softmax: lambda weights, ids, logits, bias: sglang.topk_softmax(weights, ids, logits, True, 1.5, bias),
    sglang.topk_sigmoid: lambda weights, ids, logits: sglang.topk_sigmoid(weights, ids, logits, True, None, 2.5, 1),
    sglang.moe_fused_gate: lambda logits, bias, num_valid: sglang.moe_fused_gate(
        logits, bias, K + 1, "Sigmoid", 1, True, 2.5, False, 0.0, 4, 2, num_token_non_padded=num_valid, packed_out=None
    ),
    sglang.fast_topk: lambda vocab, counts: sglang.fast_topk(vocab, counts, K),
    sglang.fast_topk_v2: lambda vocab, counts, order: sglang.fast_topk_v2(vocab, counts, K, order),
    sglang.fast_topk_transform_fused: lambda vocab, counts, seen, starts, order: sglang.fast_topk_transform_fused(
        vocab, counts, seen, starts, K, order
    ),
    sglang.fast_topk_transform_ragged_fused: lambda vocab, counts, order: sglang.fast_topk_transform_ragged_fused(
        vocab, counts, order, K
    ),
    sglang.topk_transform_paged: lambda vocab, counts, seen, ids, sources: sglang.topk_transform_paged(
        vocab, counts, seen, ids, 4, sources
    ),
    sglang.topk_transform_paged_v2: lambda vocab, counts, seen, ids: sglang.topk_transform_paged_v2(
        vocab, counts, seen, ids, 4, sglang.plan_topk_v2(counts)
    ),
    sglang.topk_transform_packed_v2: lambda vocab, counts, seen, ids, order: sglang.topk_transform_packed_v2(
        vocab, counts, seen, ids, 4, row_starts=order, row_to_batch=order
    ),
    sglang.topk_transform_ragged_v2: lambda vocab, counts, order, ids: sglang.topk_transform_ragged_v2(
        vocab, counts, out_offsets=order, out_indices=ids
    ),
    vllm.topk_softmax: lambda weights, ids, sources, logits: vllm.topk_softmax(weights, ids, sources, logits, True),
    vllm.topk_sigmoid: lambda weights, ids, sources, logits: vllm.topk_sigmoid(weights, ids, sources, logits),
    vllm.grouped_topk: lambda logits, bias, padding: vllm.grouped_topk(logits, 4, 2, K, True, 2.5, bias, 1, padding),
    vllm.topk_hash_softplus_sqrt: lambda weights, ids, sources, logits, token_ids, table: vllm.topk_hash_softplus_sqrt(
        weights, ids, sources, logits, True, 1.5, None, token_ids, table
    ),
    vllm.llama4_routing: lambda slots, logits: vllm.llama4_routing(slots, logits, K, False),
    vllm.moe_align_block_size: lambda picks, sorted_ids, block_experts, total, ids: vllm.moe_align_block_size(
        picks, EXPERTS, BLOCK, sorted_ids, block_experts, total, None, ids
    ),
    vllm.moe_sum: lambda slots, sums: vllm.moe_sum(slots, sums),
    vllm.apply_top_k_top_p: lambda masked, counts, shares: vllm.apply_top_k_top_p(masked, counts, shares),
    vllm.top_k_per_row_prefill: lambda vocab, order, counts, ids: vllm.top_k_per_row_prefill(
        vocab, order, counts, ids, len(vocab), *vocab.stride(), K
    ),
    vllm.top_k_per_row_decode: lambda vocab, counts, ids: vllm.top_k_per_row_decode(
        vocab, 1, counts, ids, len(vocab), *vocab.stride(), K
    ),
    vllm.cooperative_topk: lambda vocab, counts, ids, words: vllm.cooperative_topk(vocab, counts, ids, words, K, 9),
    vllm.persistent_topk: lambda vocab, counts, ids, words: vllm.persistent_topk(vocab, counts, ids, words, K, 9),
}
ONE_FOR_EACH_OP = {vllm.topk_softmax, vllm.moe_align_block_size, aiter_lite.moe_sum, aiter_lite.sample}
ONE_FOR_EACH_OP |= {aiter_lite.moe_sorting, aiter_lite.Placement, aiter_lite.ragged_topk}
ONE_FOR_EACH_OP |= {aiter_lite.gate, aiter_lite.route_and_align, aiter_lite.token_logprobs, aiter_lite.verify}


def name_of(operator):
    return f"{operator.__module__.rpartition('.')[2]}.{operator.__name__}"


each_operator = pytest.mark.parametrize("operator", CASES, ids=name_of)
each_operator_most_slow = pytest.mark.parametrize(
    "operator",
    [pytest.param(operator, marks=() if operator in ONE_FOR_EACH_OP else pytest.mark.slow) for operator in CASES],
    ids=name_of,
)


def read_tensors(rows):
    token_ids, table = hash_inputs(rows, EXPERTS, K, "cpu")
    return {
        "logits": randn(rows, EXPERTS, seed=rows),
        "hidden": randn(rows, HIDDEN, seed=rows),
        "projection": randn(EXPERTS, HIDDEN),
        "bias": small_bias(EXPERTS, "cpu"),
        "padding": every_third(rows, "cpu"),
        "num_valid": torch.tensor([rows - 1]),
        "token_ids": token_ids,
        "table": table,
        "picks": randint(-1, EXPERTS, rows, K),
        "expert_map": torch.arange(EXPERTS).flip(0) - 1,
        "replicas": randint(0, EXPERTS + 2, EXPERTS, 3),
        "replica_counts": randint(1, 4, EXPERTS),
        "slots": randn(rows, K, HIDDEN),
        "vocab": randn(rows, VOCABULARY, seed=rows),
        "shares": randn(rows).sigmoid(),
        "counts": randint(0, 20, rows),
        "seeds": randint(0, 2**62, rows),
        "unsigned_seeds": randint(-(2**62), 2**62, rows).view(torch.uint64),
        "order": torch.arange(rows).flip(0),
        "starts": torch.arange(rows + 1) // 2 * 2,
        "biases": randn(rows, K) * 9,
        "words": randint(-(2**31), 2**31, rows, (VOCABULARY + 31) // 32).int(),
        "seen": randint(0, 3, rows, VOCABULARY).int(),
        "probs": randn(rows, VOCABULARY).softmax(-1),
        "targets": randn(rows, K + 1, VOCABULARY, seed=rows),
        "draft_probs": randn(rows, K, VOCABULARY).softmax(-1),
    }


def written_tensors(rows):
    blocks = rows + EXPERTS
    shapes = {
        "weights": ((rows, K), F32),
        "ids": ((rows, K), I32),
        "sources": ((rows, K), I32),
        "sorted_ids": ((blocks * BLOCK,), I32),
        "block_experts": ((blocks,), I32),
        "block_counts": ((blocks,), I32),
        "sorted_weights": ((blocks * BLOCK,), F32),
        "total": ((1,), I32),
        "totals": ((2,), I32),
        "sums": ((rows, HIDDEN), F32),
        "tokens": ((rows,), I64),
        "logprobs": ((rows,), F32),
    }
    outputs = {name: poisoned(*shape, dtype=dtype, device="cpu") for name, (shape, dtype) in shapes.items()}
    return outputs | {"masked": randn(rows, VOCABULARY), "load": randint(0, 9, EXPERTS + 2)}


def inputs_of(case, rows, device):
    tensors = read_tensors(rows) | written_tensors(rows)
    return [tensors[name].to(device) for name in inspect.signature(case).parameters]


def rolled(tensor, steps):
    """A GPU has no `roll` for uint64."""
    return tensor.view(I64 if tensor.dtype == torch.uint64 else tensor.dtype).roll(steps, 0).view(tensor.dtype)


def test_every_public_operator_has_a_case():
    public = {getattr(module, name) for module in (aiter_lite, infiniops, sglang, vllm) for name in module.__all__}
    plain_torch = {aiter_lite.biased_grouped_topk_torch, aiter_lite.grouped_topk_torch, aiter_lite.pack_tokens}
    plain_torch |= {sglang.plan_topk_v2}
    assert public - plain_torch - {aiter_lite.BuildError, aiter_lite.compat, aiter_lite.distributed} == set(CASES)


@pytest.mark.sweep
@each_backend
@each_operator
def test_one_graph_gives_eager_bits_for_any_rows(device, backend, operator):
    case = CASES[operator]
    assert_one_graph_acts_as_eager(case, lambda rows: inputs_of(case, rows, device), backend)


@each_operator_most_slow
def test_opcheck(device, operator):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "aiter_lite":
                calls.append((target, args, kwargs))
                return None  # which leaves the outputs poisoned
            return super().call_function(target, args, kwargs)

    torch.compiler.reset()
    graph = torch.compile(CASES[operator], backend=lambda graph, _: Recorder(graph).run, fullgraph=True, dynamic=False)
    graph(*inputs_of(CASES[operator], 7, device))
    assert calls
    for op, args, kwargs in calls:
        opaque = getattr(torch.ops.aiter_lite, f"{op.overloadpacket.__name__}_opaque").default
        for checked in (op, opaque):
            assert set(torch.library.opcheck(checked, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.slow
@each_operator
def test_reduce_overhead(device, operator, monkeypatch):
    case, written = CASES[operator], written_tensors(1)
    copied = [name in written for name in inspect.signature(case).parameters]

    def call(*inputs):
        # torch makes no CUDA graph of one that writes to its inputs.
        own = [tensor.clone() if copy else tensor for tensor, copy in zip(inputs, copied, strict=True)]
        return case(*own), [tensor for tensor, copy in zip(own, copied, strict=True) if copy]

    graph = compiled(call, "inductor", mode="reduce-overhead")
    for rows in (7, 33):
        for step in range(4):  # a warm-up, the capture, and replays
            inputs = [rolled(tensor, step) for tensor in inputs_of(case, rows, device)]
            loaded = forget_modules(monkeypatch)
            torch.compiler.cudagraph_mark_step_begin()
            torch.manual_seed(step)
            results = graph(*inputs)
            if step == 3:
                assert bool(loaded) == (device.type == "cpu"), "a replay runs no Python"
            torch.manual_seed(step)
            assert_identical(results, call(*inputs))
