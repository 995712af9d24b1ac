"""Kinds of fault that other routers have had. The ones that need a GPU are in core/test_streams_on_gpu.py."""

import pytest
import torch
from support import DTYPES, INF, NAN, assert_right_at_every_batch_size, assert_same_bits, checked, randn, routed

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_garbage_in_padded_rows(device, dtype, score, renormalize):
    logits = randn(4, 128, dtype=dtype, device=device)
    clean = routed(logits, 8, score=score, renormalize=renormalize)
    logits[1], logits[2], logits[3] = NAN, INF, -INF
    weights, ids = checked(logits, 8, score=score, renormalize=renormalize)
    assert ids[1:].tolist() == [list(range(8))] * 3
    assert weights.isfinite().all()
    assert_same_bits((weights[0], ids[0]), (clean[0][0], clean[1][0]))


def test_a_winner_is_not_picked_again_among_infinite_keys(device):
    bias = torch.tensor([-INF, -INF, 0, -INF], device=device)
    _, ids = checked(torch.zeros(1, 4, device=device), 3, score="sigmoid", bias=bias)
    assert ids.tolist() == [[2, 0, 1]]


@pytest.mark.parametrize("tokens", [1, 64, 4096])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_go_to_the_lower_id(device, dtype, tokens):
    logits = torch.zeros(tokens, 128, dtype=dtype, device=device)
    logits[:, ::3] = -0.0
    assert checked(logits, 8)[1].tolist() == [list(range(8))] * tokens


def test_the_bias_is_not_rounded_to_the_logits_dtype(device):
    bias = 7 + 0.001 * torch.arange(8, device=device)
    weights, ids = checked(torch.zeros(1, 8, dtype=torch.bfloat16, device=device), 2, score="sigmoid", bias=bias)
    assert ids.tolist() == [[7, 6]]
    assert weights.tolist() == [[0.5, 0.5]]


def test_small_scores_survive_a_large_bias(device):
    logits, bias = torch.tensor([[-20.0, -21, -30, -30], [12, 12, 0, 0]], device=device)
    weights, ids = checked(logits[None], 2, score="sigmoid", bias=bias, renormalize=True)
    assert ids.tolist() == [[0, 1]]
    assert weights[0].tolist() == pytest.approx([0.731059, 0.268941], rel=1e-5)


def test_renormalising_scores_that_underflow(device):
    bias = torch.tensor([1.0, 1, 0, 0], device=device)
    weights, ids = checked(torch.full((1, 4), -120.0, device=device), 2, score="sigmoid", bias=bias, renormalize=True)
    assert ids.tolist() == [[0, 1]]
    assert weights.isfinite().all()


def test_dropped_groups_are_not_masked_with_zero(device):
    bias = torch.tensor([-1, -1.1, -1.2, -1.3, -2, -2, -2, -2], device=device)
    _, ids = checked(torch.zeros(1, 8, device=device), 2, score="sigmoid", bias=bias, num_groups=2, topk_groups=1)
    assert ids.tolist() == [[0, 1]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("tokens", "experts", "k"),
    [pytest.param(70000, 384, 8, marks=pytest.mark.large), (50, 160, 8), (50, 1, 1), (0, 128, 8)],
)
def test_unusual_sizes(device, tokens, experts, k):
    weights, ids = checked(randn(tokens, experts, dtype=torch.bfloat16, device=device), k)
    assert weights.shape == ids.shape == (tokens, k)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_row_stride_counts(device, dtype):
    wide = randn(4, 136, dtype=dtype, device=device)
    wide[:, 128:] = 1e4
    assert_same_bits(routed(wide[:, :128], 8), checked(wide[:, :128].contiguous(), 8))


@pytest.mark.sweep
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus", "identity"])
@pytest.mark.parametrize(
    ("experts", "options"),
    [(16, {}), (16, {"softcap": 3.0}), (256, {"num_groups": 8, "topk_groups": 4}), (1500, {})],
    ids=str,
)
def test_a_nan_logit_ranks_last_whatever_its_bias(device, experts, options, score):
    logits, bias = randn(8, experts, device=device), torch.zeros(experts, device=device)
    logits[:, [0, 9]], logits[1::2, 3], bias[[0, 3, 9]] = NAN, -INF, 50
    logits[0, 10:], logits[0, 1:3], logits[0, 5:9] = NAN, NAN, NAN
    logits[2].view(torch.int32)[0] = 0x7F800001  # a signalling one
    options = options | {"score": score, "bias": bias, "renormalize": True}
    ids = checked(logits, 4, **options)[1].tolist()
    assert ids[0] == [3, 4, 0, 1]
    assert not {0, 9} & {expert for row in ids[1:] for expert in row}
    assert [row[0] == 3 for row in ids[1::2]] == [score != "identity"] * 4
    if device.type == "cuda":
        assert_right_at_every_batch_size(logits, 4, **options)
