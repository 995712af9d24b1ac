import pytest
import torch
from support import assert_same_bits, checked, poisoned, randn, token_expert_indices

from aiter_lite.compat import infiniops

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.uint32, torch.int64], ids=str)
@pytest.mark.parametrize("optional_tensors", [False, True])
@pytest.mark.parametrize("experts", [64, 1500])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_padded_rows_keep_their_weights(device, score, experts, optional_tensors, index_dtype):
    logits = randn(9, experts, dtype=torch.float16, device=device)
    bias = randn(experts, device=device, seed=1) if optional_tensors else None
    padding = torch.arange(9, device=device) % 2 == 1 if optional_tensors else None
    outputs = [poisoned(9, 4, dtype=dtype, device=device) for dtype in (torch.float32, index_dtype, torch.int32)]
    if score == "softmax":
        assert infiniops.topk_softmax(logits, bias, padding, True, *outputs) is None
    else:
        assert infiniops.topk_sigmoid(logits, bias, padding, True, 2.5, *outputs) is None

    weights, ids = checked(logits, 4, score=score, bias=bias, renormalize=True, scale=1 if score == "softmax" else 2.5)
    ids = ids.long()
    if optional_tensors:
        ids[padding] = 2**32 - 1 if index_dtype == torch.uint32 else -1
    assert_same_bits(outputs, (weights, ids))
    assert outputs[2].tolist() == token_expert_indices(9, 4)


@pytest.mark.parametrize("norm", [0, 1, True])
def test_topksoftmax_infinilm(device, norm):
    logits = randn(9, 64, dtype=torch.float16, device=device)
    outputs = [poisoned(9, 4, dtype=dtype, device=device) for dtype in (torch.float32, torch.int32)]
    assert infiniops.topksoftmax_infinilm(logits, 4, norm, *outputs) is None
    assert_same_bits(outputs, checked(logits, 4, renormalize=bool(norm)))
