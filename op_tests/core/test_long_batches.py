"""Except on CUDA, a call is cut into batches of 2^21 rows, for HIP's limit on a grid. Results must not show it."""

import torch
from support import is_untouched, poisoned, randint, randn

from aiter_lite import moe_sum, sample, topk_softmax

CUT = 2**21
ROWS = CUT + 1000


def test_routing(device):
    best = randint(0, 4, ROWS, device=device)
    logits = torch.zeros(ROWS, 4, device=device).scatter_(1, best[:, None], 1.0)
    weights, ids, sources = (
        poisoned(ROWS, 2, dtype=dtype, device=device) for dtype in (torch.float32, *[torch.int32] * 2)
    )
    topk_softmax(weights, ids, sources, logits, False)
    assert torch.equal(ids.long(), torch.stack([best, (best == 0).long()], 1))
    assert torch.equal(sources.T.flatten().long(), torch.arange(2 * ROWS, device=device))
    assert torch.allclose(weights, torch.tensor([torch.e, 1], device=device) / (torch.e + 3), rtol=1e-5, atol=0)


def test_moe_sum(device):
    slots, output = randn(ROWS, 2, 1, device=device), poisoned(ROWS + 1, 1, dtype=torch.float32, device=device)
    moe_sum(slots, output[:-1])
    assert torch.equal(output[:-1], slots[:, 0] + slots[:, 1])
    assert is_untouched(output[-1])


def test_rows_past_the_cut_get_their_own_options_and_draws(device):
    temperature = torch.zeros(ROWS, device=device)
    temperature[:1000] = temperature[CUT:] = 1
    generator = torch.Generator(device).manual_seed(0)
    tokens, _ = sample(torch.zeros(ROWS, 2, device=device), temperature=temperature, generator=generator)
    assert not tokens[1000:CUT].any()
    assert 400 < tokens[CUT:].sum() < 600
    assert 400 < (tokens[CUT:] == tokens[:1000]).sum() < 600
