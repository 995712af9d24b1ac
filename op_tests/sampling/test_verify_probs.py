"""verify with the drafts' distribution q, where the tokens must follow the target's, p."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INF, NAN, randn
from vocab_support import (
    LONG_FOR_GPUS,
    ORDERS,
    PATHS,
    assert_follows,
    checked_verify,
    random_edits,
    random_filters,
    zipf_rows,
)

from aiter_lite import sample, sampling_probs, verify

pytestmark = pytest.mark.contract
DRAWS = 12000


@pytest.mark.parametrize("randomness", ["one seed", "seeds", "generator"])
def test_drafts_that_were_drawn_with_the_same_seed_and_offset(device, randomness):
    q, p = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.4, 0.4]], device=device)
    options = {
        "one seed": {"seed": 1, "offset": 4},
        "seeds": {"seed": torch.arange(DRAWS, device=device)},
        "generator": {"generator": torch.Generator(device).manual_seed(0)},
    }[randomness]
    drafts, _ = sample(q.log().expand(DRAWS, 1, 3), **options)
    tokens, counts = verify(p.log().expand(DRAWS, 2, 3), drafts, draft_probs=q.expand(DRAWS, 1, 3), **options)
    assert_follows(tokens[:, 0], p)
    assert_follows(counts.long() - 1, torch.tensor([0.4, 0.6]))
    assert_follows(tokens[counts == 2, 1], p)


@pytest.mark.parametrize("filters", [{}, {"top_k": 12, "top_p": 0.9, "temperature": 1.3}], ids=str)
def test_drafts_that_were_filtered(device, filters):
    target = randn(3, 40, device=device)
    drafter = target[:2] + randn(2, 40, device=device, seed=1)
    q, p = sampling_probs(drafter, top_k=5), sampling_probs(target, **filters)
    drafts = torch.stack([sample(drafter[j].expand(DRAWS, -1), top_k=5, seed=1, offset=j)[0] for j in range(2)], 1)
    tokens, counts = verify(target.expand(DRAWS, 3, -1), drafts, draft_probs=q.expand(DRAWS, 2, -1), seed=1, **filters)
    for step in range(3):
        assert_follows(tokens[counts > step, step], p[step])
    first, second = torch.minimum(p[:2], q).sum(1).tolist()
    assert_follows(counts.long() - 1, torch.tensor([1 - first, first * (1 - second), first * second]))


def test_verdicts_that_need_no_random_number(device):
    cases = [  # p, q, the draft, and the tokens
        ([0.5, 0.5, 0], [0.5, 0.5, 0], 1, [1, 2]),
        ([0.5, 0.5, 0], [1, 0, 0], 1, [1, 2]),
        ([0.5, 0.5, 0], [1, NAN, 0], 1, [1, 2]),
        ([0.5, 0.5, 0], [1, -1, 0], 1, [1, 2]),
        ([0.5, 0.5, 0], [0.6, 0, 0.4], 2, [1, -1]),
        ([0.5, 0.5, 0], [0.6, NAN, 0], 2, [1, -1]),  # p is 0, and so is q
        ([0.5, 0.5, 0], [0, INF, -9], 1, [0, -1]),
        ([0, 1, 0], [0, 2, 1], 2, [1, -1]),  # nothing is left of p
        ([0, 1, 0], [0, 1, 0], 3, [1, -1]),
        ([0, 0, 0], [1, 0, 0], 0, [0, -1]),
    ]
    p, q, drafts, expected = (torch.tensor(column, device=device) for column in zip(*cases, strict=True))
    logits = torch.stack([p, torch.eye(3, device=device)[2].expand_as(p)], 1).log()
    tokens, _ = checked_verify(logits, drafts[:, None], draft_probs=q[:, None])
    assert tokens.tolist() == expected.tolist()


def test_the_last_token_is_not_samples(device):
    """A drafter that used `sample` with this seed and offset must not have had the same random number."""
    logits, none = torch.zeros(8, 1, 3000, device=device), torch.zeros(8, 0, dtype=torch.int64, device=device)
    tokens, _ = checked_verify(logits, none, draft_probs=logits[:, :0])
    assert (tokens != sample(logits, seed=7)[0]).all()


@pytest.mark.parametrize("has_edits", [False, True], ids=["plain", "edits"])
@pytest.mark.parametrize("vocab", [1000, 9001, pytest.param(163844, marks=LONG_FOR_GPUS)])
def test_each_verdict_and_token(device, vocab, has_edits):
    logits = zipf_rows(vocab, [1, 700, 30, 100, 100, 30, 700, 1], device=device).view(4, 2, vocab)
    q = (logits[:, :1] + randn(4, 1, vocab, device=device)).softmax(2)
    edits, seen = random_edits(4, vocab, device, masks=8) if has_edits else {}, set()
    for offset, filters in enumerate([*PATHS, {"temperature": 0}]):
        drafts, _ = sample(q.log(), seed=offset)
        seen |= set(checked_verify(logits, drafts, draft_probs=q, offset=offset, **filters, **edits)[1].tolist())
    assert seen == {1, 2}


@settings(max_examples=30)
@given(st.data())
def test_any_requests(device, data):
    vocab, n = data.draw(st.integers(1, 3000)), data.draw(st.integers(0, 3))
    seed = data.draw(st.integers(0, 2**64 - 1))
    logits = randn(3, n + 1, vocab, device=device, seed=seed % 99) * data.draw(st.floats(0, 8))
    q = (logits[:, :n] + randn(3, n, vocab, device=device) * data.draw(st.floats(0, 2))).softmax(2)
    options = random_filters(3, device, seed % 99) if data.draw(st.booleans()) else {}
    options |= random_edits(3, vocab, device, 3 * (n + 1), seed % 99) if data.draw(st.booleans()) else {}
    options |= {"order": data.draw(st.sampled_from(ORDERS)), "seed": seed}
    checked_verify(logits, sample(q.log(), seed=1)[0], draft_probs=q, **options)
