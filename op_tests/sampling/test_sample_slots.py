"""Slots, and the other indices in tensors, none of which is trusted."""

import pytest
import torch
from support import INF, randint, randn
from vocab_support import (
    assert_identical,
    checked_mask,
    checked_probs,
    checked_sample,
    checked_verify,
    map_tensors,
    random_edits,
    random_filters,
    sampled,
)

from aiter_lite import LogitBias

pytestmark = pytest.mark.contract


def requests(slots, vocab, device):
    """All that slots index."""
    edits = random_edits(slots, vocab, device)
    del edits["bitmask"]
    return random_filters(slots, device) | edits | {"seed": torch.arange(slots, device=device) + 100}


def garbage(count, *shape, dtype, device, seed):
    """Half are indices below `count`. The rest are near misses, extremes, and ones whose low 32 bits are in range."""
    limits = torch.iinfo(dtype)
    wild = [-1, count, count + 1, limits.min, limits.max, 2**24, 2**30, -count]
    wild += [2**32, 2**32 + 1, 1 - 2**32, 2**62 + 1] * (dtype == torch.int64)
    picked = torch.tensor(wild)[randint(0, len(wild), *shape, seed=seed)]
    tame = randint(0, count, *shape, seed=seed + 1000)
    return picked.where(randint(0, 2, *shape, seed=seed + 2000) == 0, tame).to(device, dtype)


def test_slots_pick_each_rows_state(device):
    logits, state = randn(6, 2500, device=device) * 2, requests(9, 2500, device)
    slots = torch.tensor([8, 0, 3, 3, 5, 1], dtype=torch.int32, device=device)
    by_row = {"offset": torch.arange(6, device=device), "bitmask": random_edits(6, 2500, device)["bitmask"]}
    gathered = map_tensors(lambda tensor: tensor[slots], state)
    assert_identical(checked_sample(logits, slots=slots, **state, **by_row), sampled(logits, **gathered, **by_row))


def test_requests_keep_their_state_when_they_move(device):
    logits, state = randn(6, 2500, device=device) * 2, requests(6, 2500, device)
    slots, order = torch.arange(6, device=device), [4, 2, 5, 0, 3, 1]
    tokens, logprobs = checked_sample(logits, slots=slots, **state)
    assert_identical(sampled(logits[order], slots=slots[order], **state), (tokens[order], logprobs[order]))


def test_offsets_and_masks_go_by_row(device):
    logits, slots = torch.zeros(3, 4000, device=device), torch.tensor([2, 2, 2], device=device)
    seeds, offsets = torch.tensor([1, 2, 3], device=device), torch.tensor([5, 6, 5], device=device)
    tokens = checked_sample(logits, slots=slots, seed=seeds, offset=offsets)[0].tolist()
    assert tokens[0] == tokens[2] != tokens[1]
    masks = torch.tensor([[1], [2], [4]], dtype=torch.int32, device=device)
    assert checked_sample(logits, slots=slots, seed=seeds, bitmask=masks)[0].tolist() == [0, 1, 2]
    rows = torch.tensor([1, 2, 0], device=device)
    assert checked_sample(logits, slots=slots, seed=seeds, bitmask=masks, bitmask_rows=rows)[0].tolist() == [1, 2, 0]


@pytest.mark.parametrize("vocab", [5, 9000])
def test_a_slot_out_of_range_gives_nothing(device, vocab):
    logits, slots = randn(5, vocab, device=device), torch.tensor([-1, 3, 2**32, 2, -(2**63)], device=device)
    options, bad = {"slots": slots, "top_k": torch.tensor([0, 0, 3], device=device)}, [0, 1, 2, 4]
    for raw_logprobs in (False, True):
        tokens, logprobs = checked_sample(logits, raw_logprobs=raw_logprobs, **options)
        assert (tokens[bad].tolist(), logprobs[bad].tolist()) == ([0] * 4, [-INF] * 4)
    assert (checked_mask(logits, **options) > -INF).sum(1).tolist() == [0, 0, 0, 3, 0]
    assert (checked_probs(logits, **options) != 0).sum(1).tolist() == [0, 0, 0, 3, 0]
    assert checked_sample(logits, slots=slots, top_k=options["top_k"][:0])[1].tolist() == [-INF] * 5


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("is_flat", [False, True], ids=["dense", "flat"])
def test_garbage_in_every_index(device, dtype, is_flat):
    rows, vocab, seeds = 24, 1100, iter(range(99))

    def indices(count, *shape):
        return garbage(count, *shape, dtype=dtype, device=device, seed=next(seeds))

    logits, edits = randn(rows, vocab, device=device), random_edits(12, vocab, device, masks=4)
    entries = (90,) if is_flat else (12, 30)
    bias = LogitBias(indices(vocab, *entries), randn(*entries, device=device) * 4, indices(30, 12))
    bias = bias._replace(starts=indices(90, 12) if is_flat else None)
    counts = indices(3, 12, vocab).int().clamp(max=2**30)
    options = edits | {
        "slots": indices(12, rows),
        "top_k": indices(vocab, 12),
        "bitmask_rows": indices(4, rows),
        "logit_bias": bias,
        "penalties": edits["penalties"]._replace(counts=counts, rows=indices(12, rows)),
    }
    checked_sample(logits, offset=indices(9, rows), seed=indices(9, 12), **options)
    checked_probs(logits, **options | {"logit_bias": bias._replace(lengths=None)})
    if is_flat:
        layout = {"row_starts": indices(rows, rows + 1), "max_drafts": 2, "offset": indices(9, rows)}
        checked_verify(logits, indices(vocab, rows), **layout, **options)
    else:
        options["bitmask_rows"] = indices(4, rows, 2)
        checked_verify(logits[:, None].expand(-1, 2, -1), indices(vocab, rows, 1), **options)
