"""pack_tokens, which is plain torch on every device."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aiter_lite import pack_tokens


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_example(device, dtype):
    ids = torch.tensor([[0, 31, 33, 33, 69], [-1, 70, 95, -(2**31), 2**31 - 1]], dtype=dtype, device=device)
    mask = pack_tokens(ids, 70)
    assert (mask.dtype, mask.device) == (torch.int32, ids.device)
    assert mask.tolist() == [[1 - 2**31, 2, 32], [0, 0, 0]]


def test_any_leading_dimensions_and_strides(device):
    ids = torch.arange(120, device=device).view(5, 4, 6).permute(2, 1, 0)[::2]
    assert torch.equal(pack_tokens(ids, 100), pack_tokens(ids.reshape(12, 5), 100).view(3, 4, 4))
    assert pack_tokens(ids[0, 0], 64).tolist() == [1 + 2**24, 2**16]
    assert pack_tokens(ids[0, :2, :0], 33).tolist() == [[0, 0], [0, 0]]
    assert pack_tokens(ids[0, :0], 33).shape == (0, 2)


@settings(max_examples=40)
@given(st.integers(1, 200), st.lists(st.integers(-3, 203) | st.integers(-(2**63), 2**63 - 1), max_size=300))
def test_any_ids(device, vocab, ids):
    tensor = torch.tensor(ids, dtype=torch.int64, device=device)
    words = pack_tokens(tensor, vocab).tolist()
    assert len(words) == -(-vocab // 32)
    marked = {token for token in range(32 * len(words)) if words[token // 32] >> token % 32 & 1}
    assert marked == {token for token in ids if 0 <= token < vocab}
    assert tensor.tolist() == ids
