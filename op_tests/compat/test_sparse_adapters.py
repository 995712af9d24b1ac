"""aiter's, vLLM's and SGLang's signatures for sparse attention's top-k, against Python's own sort."""

import pytest
import torch
from support import INF, is_untouched, poisoned, randn, refuses

import aiter_lite as aiter
from aiter_lite.compat import sglang, vllm

pytestmark = pytest.mark.contract
F32, I32 = torch.float32, torch.int32
ROWS, WIDTH, K, PAGE = 4, 24, 5, 4
ZEROS, STARTS, LENGTHS, ENDS = [0] * ROWS, [0, 3, 7, 2], [24, 3, 12, 0], [24, 6, 19, 2]
PAGES = [[7 * row + 5 - page for page in range(WIDTH // PAGE)] for row in range(ROWS)]


@pytest.fixture
def scores(device):
    """With ties, and with gaps between the rows."""
    return (randn(ROWS, WIDTH + 3, device=device) * 2).round()[:, :WIDTH]


@pytest.fixture
def ints(device):
    return lambda numbers: torch.tensor(numbers, dtype=I32, device=device)


@pytest.fixture
def output(device):
    return lambda dtype=I32: poisoned(ROWS, K, dtype=dtype, device=device)


def best(scores, starts, ends, written=lambda row, position: position):
    """What is `written` for the best positions of each window, which count from its start, and then -1."""
    rows = []
    for number, (row, start, end) in enumerate(zip(scores.tolist(), starts, ends, strict=True)):
        window = row[start : max(end, 0)]
        positions = sorted(sorted(range(len(window)), key=window.__getitem__, reverse=True)[:K])
        rows.append([written(number, position) for position in positions] + [-1] * (K - len(positions)))
    return rows


def column(row, position):
    return STARTS[row] + position


def slot(row, position):
    return PAGES[row][position // PAGE] * PAGE + position % PAGE


def values_at(scores, columns, padding=-INF):
    return [[row[c] if c >= 0 else padding for c in own] for row, own in zip(scores.tolist(), columns, strict=True)]


def test_aiters_prefill_counts_from_column_0(scores, ints, output):
    with torch.inference_mode():
        indices, values = output(), output(F32)
    scores.requires_grad_()
    assert aiter.top_k_per_row_prefill(scores, ints(STARTS), ints(ENDS), indices, values, ROWS, 27, 1, K) is None
    assert indices.tolist() == best(scores, STARTS, ENDS, column)
    assert values.tolist() == values_at(scores, indices.tolist())


def test_vllms_prefill_counts_from_the_start_and_leaves_spare_rows(scores, ints, output):
    indices = output()
    vllm.top_k_per_row_prefill(scores, ints(STARTS), ints(ENDS), indices, 3, *scores.stride(), K)
    assert indices[:3].tolist() == best(scores, STARTS, ENDS)[:3]
    assert is_untouched(indices[3])


@pytest.mark.parametrize(
    ("next_n", "lengths", "ends"),
    [
        (1, [99, 3, -1, 12], [24, 3, 0, 12]),
        (2, [5, 20], [4, 5, 19, 20]),
        (2, [[-(2**31)], [25]], [0, 0, 24, 24]),
        (4, [2, 9], [0, 0, 1, 2]),
    ],
)
def test_a_decode_rows_length_follows_from_next_n(scores, ints, output, next_n, lengths, ends):
    indices, values, others = output(), output(F32), output()
    aiter.top_k_per_row_decode(scores, next_n, ints(lengths), indices, ROWS, *scores.stride(), K, True, values, 24)
    vllm.top_k_per_row_decode(scores, next_n, ints(lengths), others, ROWS, *scores.stride(), K)
    assert indices.tolist() == others.tolist() == best(scores, ZEROS, ends)
    assert values.tolist() == values_at(scores, indices.tolist())


def test_vllm_takes_a_length_for_each_draft_row(scores, ints, output):
    lengths, workspace = ints(LENGTHS).view(2, 2), output()
    per_row, cooperative, persistent = output(), output(), output()
    vllm.top_k_per_row_decode(scores, 2, lengths, per_row, ROWS, *scores.stride(), K)
    vllm.cooperative_topk(scores, lengths, cooperative, workspace, K, 8)
    vllm.persistent_topk(scores, lengths, persistent, workspace, K, 8)
    assert per_row.tolist() == cooperative.tolist() == best(scores, ZEROS, LENGTHS)
    assert persistent.tolist() == best(scores, ZEROS, [8, 3, 8, 0])
    assert is_untouched(workspace)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_plain(scores, ints, output, largest):
    ids, values, keys = output(), output(F32), scores if largest else -scores
    aiter.topk_plain(scores, ids, None, K, largest, ints([]), ints([]))
    assert ids.tolist() == best(keys, ZEROS, [WIDTH] * ROWS)
    aiter.topk_plain(scores, ids, values, K, largest, ints(STARTS), ints(ENDS), *scores.stride())
    assert ids.tolist() == best(keys, STARTS, ENDS, column)
    assert values.tolist() == values_at(scores, ids.tolist(), -INF if largest else INF)


def test_values_of_rows_without_columns_are_padding(scores, output):
    ids, values = output(), output(F32)
    aiter.topk_plain(scores[:, :0], ids, values, K)
    assert (ids.tolist(), values.tolist()) == ([[-1] * K] * ROWS, [[-INF] * K] * ROWS)


def test_sglangs_ragged_forms(scores, ints, output):
    lengths, starts, indices, before = ints(LENGTHS), ints(STARTS), output(), scores.clone()
    assert sglang.fast_topk(scores, lengths, K).tolist() == best(scores, ZEROS, LENGTHS)
    assert sglang.fast_topk_v2(scores, lengths, K, starts).tolist() == best(scores, STARTS, ENDS)
    offsets, expected = ints([0, 100, 200, 300]), best(scores, STARTS, ENDS, lambda row, position: 100 * row + position)
    assert sglang.fast_topk_transform_ragged_fused(scores, lengths, offsets, K, starts).tolist() == expected
    sglang.topk_transform_ragged_v2(scores, lengths, out_offsets=offsets, out_indices=indices, row_starts=starts)
    assert indices.tolist() == expected
    assert torch.equal(scores, before)


@pytest.mark.parametrize(
    ("bounds", "starts", "owners"),
    [
        ([0] * 5, None, [0, 1, 2, 3]),
        ([0, 1, 1, 4], None, [0, 2, 2, 2]),
        ([1, 2, 2, 2, 2], STARTS, [None, 0, None, None]),
    ],
    ids=["decode", "verify", "rows of no request"],
)
def test_sglangs_fused_transform_finds_each_rows_request(scores, ints, bounds, starts, owners):
    table = ints([[100 * request + position for position in range(WIDTH)] for request in range(len(bounds) - 1)])
    found = sglang.fast_topk_transform_fused(scores, ints(LENGTHS), table, ints(bounds), K, starts and ints(starts))
    window = (STARTS, ENDS) if starts else (ZEROS, LENGTHS)
    assert found.tolist() == best(scores, *window, lambda row, p: -1 if owners[row] is None else 100 * owners[row] + p)


def test_sglangs_paged_forms(scores, ints, output):
    lengths, table = ints(LENGTHS), ints(PAGES)
    plan = sglang.plan_topk_v2(lengths)
    assert (plan.shape, plan.dtype) == ((ROWS + 1, 2), I32)
    assert sglang.plan_topk_v2(lengths, out=plan) is plan
    first, second, raw, unpaged, packed = (output() for _ in range(5))
    sglang.topk_transform_paged(scores, lengths, table, first, PAGE)
    sglang.topk_transform_paged_v2(scores, lengths, table, second, PAGE, plan, raw, deterministic=True)
    sglang.topk_transform_paged_v2(scores, lengths, None, unpaged, PAGE, plan)
    assert first.tolist() == second.tolist() == best(scores, ZEROS, LENGTHS, slot)
    assert raw.tolist() == unpaged.tolist() == best(scores, ZEROS, LENGTHS)
    starts, owners = ints(STARTS), ints([3, 2, 1, 0])
    sglang.topk_transform_packed_v2(scores, lengths, table, packed, PAGE, row_starts=starts, row_to_batch=owners)
    assert packed.tolist() == best(scores, STARTS, ENDS, lambda row, position: slot(3 - row, position))


def test_vllm_refuses_lengths_that_could_be_read_in_two_ways(scores, ints, output):
    for lengths in ([[5], [8], [0], [0]], [[1, 2, 3], [4, 5, 6]]):
        with refuses(ValueError, "could hold the length of each row or of each request: pass it as [B, 2] or as [B]"):
            vllm.top_k_per_row_decode(scores, 2, ints(lengths), output(), ROWS, *scores.stride(), K)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_plain_does_not_write_over_its_input(scores, largest):
    with refuses(ValueError, "topk_ids must have memory of its own, got that of x"):
        aiter.topk_plain(scores, scores.view(I32)[:, :K], None, K, largest)


def test_one_graph_holds_a_decode_step(scores, ints, output):
    def step(scores, lengths, indices, values):
        aiter.top_k_per_row_decode(scores, 2, lengths, indices, len(scores), *scores.stride(), K, values=values)

    indices, values = output(), output(F32)
    torch.compile(step, backend="eager", fullgraph=True)(scores, ints([5, 20]), indices, values)
    assert indices.tolist() == best(scores, ZEROS, [4, 5, 19, 20])
    assert values.tolist() == values_at(scores, indices.tolist())


def test_bad_arguments_are_named_before_anything_is_written(scores, ints, output):
    out, values, lengths, table = output(), output(F32), ints(LENGTHS), ints(PAGES)
    sizes = {"numRows": ROWS, "stride0": 27, "stride1": 1, "k": K}
    paged = {"seq_lens": lengths, "page_tables": table, "out_page_indices": out, "page_size": PAGE}
    good = {
        (prefill := aiter.top_k_per_row_prefill): sizes
        | {"rowStarts": lengths, "rowEnds": lengths, "indices": out, "values": values},
        (decode := aiter.top_k_per_row_decode): sizes | {"next_n": 2, "seqLens": lengths, "indices": out},
        (plain := aiter.topk_plain): {"topk_ids": out, "topk_out": values, "topk": K},
        (persistent := vllm.persistent_topk): {"lengths": lengths, "output": out, "workspace": values}
        | {"k": K, "max_seq_len": WIDTH},
        (fused := sglang.fast_topk_transform_fused): {"lengths": lengths, "page_table_size_1": table, "topk": K},
        (paged_v2 := sglang.topk_transform_paged_v2): paged | {"metadata": lengths},
        (packed := sglang.topk_transform_packed_v2): paged | {"row_starts": lengths},
    }
    for function, bad, error, message in [
        (prefill, {"numRows": 5}, ValueError, "numRows must be from 0 to 4 (the rows of logits), got 5"),
        (prefill, {"stride0": WIDTH}, ValueError, "stride0 must be logits.stride(0), 27, got 24"),
        (prefill, {"stride1": True}, TypeError, "stride1 must be an integer"),
        (prefill, {"k": K + 1}, ValueError, "indices must have shape [4, 6]"),
        (prefill, {"rowStarts": lengths[:3]}, ValueError, "rowStarts must have shape [4]"),
        (prefill, {"rowEnds": None}, TypeError, "rowEnds must be a torch.Tensor"),
        (prefill, {"values": output()}, TypeError, "values must have dtype torch.float32"),
        (prefill, {"values": values[:, :2]}, ValueError, "values must have the shape of indices, [4, 5]"),
        (prefill, {"values": values[:1].expand(ROWS, K)}, ValueError, "values must have contiguous rows"),
        (prefill, {"values": scores[:, :K]}, ValueError, "values must have memory of its own, got that of logits"),
        (decode, {"next_n": 3}, ValueError, "next_n must divide the number of rows, 4, got 3"),
        (decode, {"seqLens": lengths.view(2, 2)}, ValueError, "seqLens must have shape [2], a length for each request"),
        (decode, {"seqLens": lengths.bool()}, TypeError, "seqLens must have dtype torch.int32 or torch.int64"),
        (decode, {"row_starts": lengths}, ValueError, "row_starts is not supported"),
        (decode, {"plane_width": WIDTH}, ValueError, "plane_width is not supported"),
        (plain, {"nan_high": True}, ValueError, "nan_high is not supported"),
        (plain, {"rowEnds": lengths}, ValueError, "rowStarts and rowEnds go together, got only rowEnds"),
        (plain, {"stride1": 2}, ValueError, "stride1 must be x.stride(1), 1, got 2"),
        (plain, {"topk": 0}, ValueError, "topk must be from 1"),
        (persistent, {"output": None}, TypeError, "output must be a torch.Tensor"),
        (persistent, {"max_seq_len": -1}, ValueError, "max_seq_len must be from 0"),
        (fused, {"cu_seqlens_q": lengths}, ValueError, "cu_seqlens_q must have shape [5]"),
        (paged_v2, {"out_raw_indices": out}, ValueError, "out_raw_indices must have memory of its own"),
        (paged_v2, {"out_raw_indices": output(), "page_tables": None}, ValueError, "out_raw_indices needs page_tables"),
        (packed, {"row_to_batch": lengths.float()}, TypeError, "row_to_batch must have dtype"),
    ]:
        with refuses(error, message):
            function(scores, **good[function] | bad)
    assert is_untouched(out)
    assert is_untouched(values)
