"""A call of each operator on the CPU. recorded.jsonl holds their lines, in this order."""

import torch

import aiter_lite

logits, bias = torch.zeros(3, 8), torch.zeros(8)
weights, ids = torch.empty(3, 2), torch.empty(3, 2, dtype=torch.int32)

aiter_lite.route(logits, 2, renormalize=True)
aiter_lite.Router(8, 2, score="sqrtsoftplus", renormalize=True, hash_table=torch.tensor([[0, 1]]))(
    logits, token_ids=torch.zeros(3, dtype=torch.int64)
)
aiter_lite.route(logits.half(), 2, num_shared_experts=1, softcap=30.0, num_valid=torch.tensor([2], dtype=torch.int32))
aiter_lite.topk_softmax(weights, ids, torch.empty_like(ids), logits, False)
aiter_lite.topk_sigmoid(weights, ids, logits)
aiter_lite.topk_gating(weights, ids, logits, bias)
aiter_lite.grouped_topk(logits, weights, ids, 2, 1, True)
aiter_lite.biased_grouped_topk(logits, bias, weights, ids, 2, 1, True)
aiter_lite.compat.sglang.moe_fused_gate(logits, bias, 3, "sigmoid", 1, True, 4.0)
aiter_lite.moe_align(ids, num_experts=256, block_size=2)
aiter_lite.moe_sum(torch.ones(3, 2, 4).bfloat16(), torch.empty(3, 4).bfloat16())
aiter_lite.gate(torch.ones(3, 16).bfloat16(), torch.ones(8, 16).bfloat16(), 2, renormalize=True)
aiter_lite.route_and_align(logits, 2, block_size=2, renormalize=True)
aiter_lite.topk(logits, 2)
aiter_lite.sample(logits, seed=1)
aiter_lite.mask_logits(logits, top_k=2)
aiter_lite.top_k_sampling(logits.bfloat16(), 2)
