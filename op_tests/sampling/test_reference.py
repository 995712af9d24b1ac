"""The reference's checks refuse results that are nearly right."""

import pytest
import torch
from support import INF, randn
from vocab_support import random_edits, random_step

from aiter_lite import mask_logits, sample, sampling_probs, token_logprobs, verify
from aiter_lite.ops.sampling import reference


def assert_refused(check, *arguments, **options):
    with pytest.raises(AssertionError):
        check(*arguments, **options)


def test_philox_gives_the_published_answers():
    assert reference.philox(0, 0, 0) == 0x9B00DBD8_BC57AC4C_E169C58D_6627E8D5
    assert reference.philox(2**64 - 1, 2**64 - 1, 2**64 - 1) == 0x6D5451FD_A20BC7C6_41C83B0E_408F276D


def test_samples_and_probabilities():
    logits, options = randn(8, 300), random_edits(8, 300, "cpu") | {"top_k": 50, "top_p": 0.6, "min_p": 0.02}
    (tokens, logprobs), probs = sample(logits, seed=1, **options), sampling_probs(logits, **options)
    for change in [{"order": "sglang"}, {"top_p": 0.62}, {"bitmask": None}, {"logit_bias": None}, {"penalties": None}]:
        assert_refused(reference.check_sample, logits, tokens, logprobs, seed=1, **options | change)
        assert_refused(reference.check_probs, logits, probs, **options | change)
    assert_refused(reference.check_sample, logits, tokens, None, seed=1, offset=1, **options)
    assert_refused(reference.check_sample, logits, tokens, logprobs + 1e-4, **options)
    assert_refused(reference.check_probs, logits, probs * 1.0001, **options)
    assert_refused(reference.check_probs, logits, probs.clamp(min=1e-44), **options)
    assert_refused(reference.check_sample, logits, *sample(logits, seed=1, min_p=1e-30), seed=1)
    assert_refused(reference.check_mask, logits, mask_logits(logits, top_k=9), top_k=10)


def test_token_logprobs():
    logits, tokens = randn(2, 300), torch.tensor([5, 300])
    ids, logprobs, ranks = token_logprobs(logits, tokens, 2)
    for wrong in [
        (ids[:, [0, 2, 1]], logprobs[:, [0, 2, 1]], ranks),
        (ids, logprobs + 1e-4, ranks),
        (ids, logprobs.where(logprobs > -INF, -1e38), ranks),
        (ids, logprobs, ranks.clamp(min=1)),
    ]:
        assert_refused(reference.check_token_logprobs, logits, tokens, *wrong)


@pytest.mark.parametrize("has_probs", [False, True])
def test_verdicts(has_probs):
    step = random_step(40, 30, "cpu")
    logits, drafts, options = step["logits"], step["drafts"], {"draft_probs": step["q"] if has_probs else None}
    tokens, counts = verify(logits, drafts, seed=1, **options)
    reference.check_verify(logits, drafts, tokens, counts, seed=1, **options)
    assert_refused(reference.check_verify, logits, drafts, tokens, counts, seed=2, **options)
    assert_refused(reference.check_verify, logits, drafts, tokens.clamp(min=0), counts, **options)
    rejected, accepted = int(counts.argmin()), int(counts.argmax())
    for row, wrong in [
        (rejected, [(tokens[rejected, 0] + 1) % 30, -1, -1]),
        (rejected, [drafts[rejected, 0], 0, -1]),
        (accepted, [drafts[accepted, 0], -1, -1]),
    ]:
        changed = tokens.clone()
        changed[row] = torch.tensor(wrong)
        assert_refused(reference.check_verify, logits, drafts, changed, (changed >= 0).sum(1), seed=1, **options)
