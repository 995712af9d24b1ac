"""What the tests of the engines' signatures share."""

import torch
from support import poisoned, randint, randn

DEEPSEEK_V3 = {"score": "sigmoid", "num_groups": 8, "topk_groups": 4, "renormalize": True, "scale": 2.5}


def small_bias(experts, device):
    return randn(experts, device=device, seed=1) * 0.1


def every_third(tokens, device):
    return torch.arange(tokens, device=device) % 3 == 1


def hash_inputs(tokens, experts, k, device, dtype=torch.int32, vocab=50):
    """Token ids, and a table with k distinct experts in each row."""
    token_ids = randint(0, vocab, tokens)
    table = randn(vocab, experts, seed=2).topk(k).indices
    return token_ids.to(device, dtype), table.to(device, dtype)


def router_outputs(logits, k, index_dtype=torch.int32):
    """Poisoned weights, ids and token_expert_indices."""
    dtypes = (torch.float32, index_dtype, torch.int32)
    return [poisoned(len(logits), k, dtype=dtype, device=logits.device) for dtype in dtypes]


def vllm_align_outputs(topk_ids, experts, block_size, whole_blocks=False):
    """Poisoned outputs of the sizes that vLLM allocates. `whole_blocks` is its pad_sorted_ids."""
    positions = topk_ids.numel()
    length = positions + experts * (block_size - 1)
    if whole_blocks:
        length += -length % block_size
    if positions < experts:
        length = min(length, positions * block_size)
    sizes = (length, -(-length // block_size), 1)
    return [poisoned(size, dtype=torch.int32, device=topk_ids.device) for size in sizes]


def by_id(weights, ids):
    """For routers that promise no order."""
    ids, order = ids.sort(-1)
    return weights.gather(-1, order), ids


def assert_same_routing(got, expected, rtol=2e-5):
    """Each starts with weights and ids. The ids must be equal, and the weights relatively close."""
    assert got[1].tolist() == expected[1].tolist()
    torch.testing.assert_close(got[0].double().cpu(), expected[0].double().cpu(), rtol=rtol, atol=0)
