"""vLLM's signatures against the reference. sampling/test_mask_logits.py has apply_top_k_top_p."""

import pytest
import torch
from adapter_support import (
    DEEPSEEK_V3,
    every_third,
    hash_inputs,
    router_outputs,
    small_bias,
    vllm_align_outputs,
)
from support import assert_same_bits, hard_logits, is_untouched, poisoned, randn, refuses, token_expert_indices

from aiter_lite.compat import vllm
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference

pytestmark = pytest.mark.contract
F32, I32 = torch.float32, torch.int32


def zeroed(weights, ids, padding):
    return weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)


@pytest.mark.parametrize(
    ("adapter", "score"),
    [(vllm.topk_softmax, "softmax"), (vllm.topk_sigmoid, "sigmoid"), (vllm.topk_hash_softplus_sqrt, "sqrtsoftplus")],
)
def test_the_defaults_neither_renormalise_nor_scale(device, adapter, score):
    logits = hard_logits(16, F32, device)
    weights, ids, sources = router_outputs(logits, 4)
    assert adapter(weights, ids, sources, logits) is None
    reference.check(logits, weights, ids, score=score)
    assert sources.tolist() == token_expert_indices(len(logits), 4)


@pytest.mark.parametrize("index_dtype", [I32, torch.uint32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("adapter", "score", "scale"), [(vllm.topk_softmax, "softmax", []), (vllm.topk_sigmoid, "sigmoid", [2.5])]
)
def test_padded_rows_of_softmax_and_sigmoid_keep_their_weights(device, adapter, score, scale, index_dtype):
    logits, bias = hard_logits(16, F32, device), small_bias(16, device)
    weights, ids, sources = router_outputs(logits, 4, index_dtype)
    adapter(weights, ids, sources, logits, True, bias, *scale)
    reference.check(logits, weights, ids, score=score, bias=bias, renormalize=True, scale=scale[0] if scale else 1)

    padding, padded = every_third(len(logits), device), router_outputs(logits, 4, index_dtype)
    adapter(*padded, logits, True, bias, *scale, padding)
    no_id = 2**32 - 1 if index_dtype == torch.uint32 else -1
    assert_same_bits(padded, (weights, ids.long().masked_fill(padding[:, None], no_id)))
    assert padded[2].tolist() == sources.tolist() == token_expert_indices(len(logits), 4)


@pytest.mark.parametrize("table_dtype", [None, I32, torch.int64], ids=str)
def test_topk_hash_softplus_sqrt(device, table_dtype):
    logits = hard_logits(256, F32, device)
    bias = None if table_dtype else small_bias(256, device)
    tokens, table = hash_inputs(len(logits), 256, 6, device, table_dtype) if table_dtype else (None, None)
    weights, ids, sources = router_outputs(logits, 6)
    vllm.topk_hash_softplus_sqrt(weights, ids, sources, logits, True, 1.5, bias, tokens, table)
    options = {"score": "sqrtsoftplus", "bias": bias, "renormalize": True, "scale": 1.5}
    reference.check(logits, weights, ids, hash_table=table, token_ids=tokens, **options)

    padding, padded = every_third(len(logits), device), router_outputs(logits, 6)
    vllm.topk_hash_softplus_sqrt(*padded, logits, True, 1.5, bias, tokens, table, padding)
    assert_same_bits(padded, zeroed(weights, ids, padding))
    assert padded[2].tolist() == sources.tolist() == token_expert_indices(len(logits), 6)


def test_input_tokens_do_nothing_without_a_table(device):
    """vLLM passes them in every layer of DeepSeek-V4."""
    logits, bias = randn(9, 256, device=device), small_bias(256, device)
    weights, ids, sources = router_outputs(logits, 6)
    vllm.topk_hash_softplus_sqrt(weights, ids, sources, logits, True, 1.5, bias, torch.arange(9, device=device))
    reference.check(logits, weights, ids, score="sqrtsoftplus", bias=bias, renormalize=True, scale=1.5)


def test_the_bias_for_image_tokens_is_refused_by_name(device):
    logits = randn(9, 16, device=device)
    outputs = router_outputs(logits, 4)
    with refuses(ValueError, "bias_vl is not supported, and must be None, got a tensor"):
        vllm.topk_hash_softplus_sqrt(*outputs, logits, bias_vl=logits[0])
    with refuses(ValueError, "image_sentinel_lo is not supported, and must be 0, got 7"):
        vllm.topk_hash_softplus_sqrt(*outputs, logits, False, 1.0, None, None, None, None, None, 7)
    assert all(map(is_untouched, outputs))
    vllm.topk_hash_softplus_sqrt(*outputs, logits, bias_vl=None, image_sentinel_lo=0)
    reference.check(logits, *outputs[:2], score="sqrtsoftplus")


def test_grouped_topk_with_sigmoid(device):
    logits, bias = hard_logits(256, F32, device), small_bias(256, device)
    weights, ids = vllm.grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1)
    assert (weights.dtype, ids.dtype, weights.shape, ids.shape) == (F32, I32, (len(logits), 8), (len(logits), 8))
    reference.check(logits, weights, ids, bias=bias, **DEEPSEEK_V3)
    padding = every_third(len(logits), device)
    assert_same_bits(vllm.grouped_topk(logits, 8, 4, 8, True, 2.5, bias, 1, padding), zeroed(weights, ids, padding))
    assert [part.shape for part in vllm.grouped_topk(logits[:0], 8, 4, 8, True, 2.5, bias, 1)] == [(0, 8)] * 2


def test_grouped_topk_takes_scores_as_they_are_by_default(device):
    scores = torch.tensor([[5.0, 0, 3, 1], [-5, -9, -1, -3]], device=device)
    bias = torch.tensor([0.0, 0, 0, 4], device=device)
    weights, ids = vllm.grouped_topk(scores, 2, 1, 2, True, 2.0, bias)
    assert ids.tolist() == [[3, 2], [3, 2]]
    assert weights.tolist() == [[0.5, 1.5], [-6, -2]]  # a negative sum divides nothing


@pytest.mark.parametrize("renormalize", [False, True])
def test_llama4_routing_never_renormalises(device, renormalize):
    logits = hard_logits(16, F32, device)
    weights, ids = vllm.llama4_routing(randn(len(logits), 32, device=device), logits, 4, renormalize)
    assert (weights.dtype, ids.dtype, ids.shape) == (F32, I32, (len(logits), 4))
    reference.check(logits, weights, ids, score="sigmoid")


def test_moe_align_block_size_by_example(device):
    topk_ids = torch.tensor([[3, 0], [1, -1], [0, 3], [0, 2]], dtype=I32, device=device)
    expert_map = torch.tensor([1, -1, 2, 0], dtype=I32, device=device)
    outputs, scatter_idx = vllm_align_outputs(topk_ids, 4, 2), poisoned(8, 1, dtype=I32, device=device)
    assert vllm.moe_align_block_size(topk_ids, 4, 2, *outputs, expert_map, scatter_idx) is None
    assert [part.tolist() for part in outputs] == [[0, 5, 1, 4, 6, 8, 7, 8, 8, 8, 8, 8], [0, 1, 1, 2, -1, -1], [8]]
    assert scatter_idx.flatten().tolist() == [0, 1, -1, -1, 4, 5, 6, 7]


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("whole_blocks", [False, True])
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "block_size"),
    [(0, 8, 256, 64), (1, 8, 256, 64), (31, 8, 256, 16), (32, 8, 256, 16), (33, 2, 8, 48), (5000, 8, 256, 64)],
)
def test_moe_align_block_size_fills_vllms_buffers(device, tokens, k, experts, block_size, whole_blocks, mapped):
    # Going round the experts takes the most padding, and so the whole of the shortest buffers.
    round_robin = torch.arange(tokens * k).view(tokens, k) % experts
    scattered = torch.randint(-1, experts + 1, (tokens, k), generator=torch.Generator().manual_seed(0))
    expert_map = (torch.arange(experts, dtype=I32, device=device) - experts // 2).clamp(min=-1) if mapped else None
    for topk_ids in (round_robin.to(device, I32), scattered.to(device, I32)):
        sizes = [*map(len, vllm_align_outputs(topk_ids, experts, block_size, whole_blocks)), tokens * k]
        buffers = [poisoned(size + 2, dtype=I32, device=device) for size in sizes]
        *outputs, scatter_idx = (buffer[1:-1] for buffer in buffers)
        vllm.moe_align_block_size(topk_ids, experts, block_size, *outputs, expert_map, scatter_idx[:, None])

        expected = reference_align.moe_align(topk_ids, experts, block_size, expert_map)
        assert expected[2].item() <= len(outputs[0])
        for got, wanted in zip(outputs, expected, strict=True):
            assert torch.equal(got, wanted[: len(got)])
        kept = reference_align.experts_of(topk_ids, experts, expert_map).flatten() >= 0
        assert torch.equal(scatter_idx, torch.arange(tokens * k, dtype=I32, device=device).where(kept, -1))
        assert all(is_untouched(buffer[[0, -1]]) for buffer in buffers)


def test_moe_align_block_size_fills_longer_buffers_to_their_end(device):
    topk_ids = torch.tensor([[1, 0, 1]], dtype=I32, device=device)
    outputs = [poisoned(size, dtype=I32, device=device) for size in (1001, 77, 1)]
    vllm.moe_align_block_size(topk_ids, 2, 2, *outputs)
    assert [part.tolist() for part in outputs] == [[1, 3, 0, 2] + [3] * 997, [0, 1] + [-1] * 75, [4]]


def test_moe_sum(device):
    slots = torch.tensor([1.0, 10, 100], device=device)[None, :, None].expand(2, 3, 4)
    topk_ids, expert_map = (torch.tensor(ids, dtype=I32, device=device) for ids in ([[0, 1, 0], [-1, 0, 1]], [0, -1]))
    for more, sums in [((), [111, 111]), ((topk_ids,), [111, 110]), ((topk_ids, expert_map), [101, 10])]:
        output = poisoned(2, 4, dtype=F32, device=device)
        assert vllm.moe_sum(slots, output, *more) is None
        assert output.tolist() == [[total] * 4 for total in sums]
