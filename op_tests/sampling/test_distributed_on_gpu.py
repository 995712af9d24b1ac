"""aiter_lite.distributed.sample through NCCL. One rank takes every step that several would."""

import pytest
import torch
from distributed_support import Ranks, assert_as_unsharded, observed, split
from support import DTYPES, needs_gpu, randn
from vocab_support import FILTERS, assert_follows, hard_rows, random_edits

import aiter_lite.distributed

pytestmark = needs_gpu
VOCAB = 40001
LAYOUT = {"shard_sizes": [VOCAB + 63], "vocab_size": VOCAB}


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    with Ranks(1, "nccl", tmp_path_factory.mktemp("ranks") / "store") as ranks:
        yield ranks


def padded(logits):
    return split(logits, LAYOUT["shard_sizes"])[0]


def every_exchange(rows):
    numbers = torch.arange(rows, device="cuda")
    return [
        {"top_k": 50, "top_p": 0.9, "seed": 3},
        {"top_k": 50, "seed": numbers, "raw_logprobs": True},
        {"top_k": numbers * 20, "max_top_k": 64, "temperature": numbers / 4, "seed": numbers},
        {"temperature": 0},
        {"top_p": 0.9, "seed": numbers},
        {"top_k": 50, "seed": (-numbers).view(torch.uint64), "slots": numbers - 1, "raw_logprobs": True},
        {"top_k": 50, "top_p": 0.1, "order": "sglang", "seed": 2**64 - 1},
        {"top_k": 50, "seed": numbers, **random_edits(rows, VOCAB, "cuda")},
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hard_rows_give_the_bits_of_the_whole_row(nccl, dtype):
    logits = hard_rows(VOCAB, dtype, "cuda")
    shard = padded(logits)
    for options in [*({"seed": 5, **filters} for filters in FILTERS), *every_exchange(len(logits))]:
        assert_as_unsharded(nccl.sample([shard], **LAYOUT, **options).result, logits, **options)


def queue_behind_a_slow_kernel(logits):
    wanted, cases = padded(logits), every_exchange(len(logits))
    shard = torch.zeros_like(wanted)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(2):  # loads the kernels and fills the stream's pool of memory, both of which may wait
            results = [aiter_lite.distributed.sample(shard, **LAYOUT, **options) for options in cases]
            stream.synchronize()
        torch.cuda._sleep(2_000_000_000)
        shard.copy_(wanted)
        results = [aiter_lite.distributed.sample(shard, **LAYOUT, **options) for options in cases]
        waited = stream.query()
    stream.synchronize()
    return waited, results


def test_calls_queue_on_the_current_stream_and_do_not_wait(nccl):
    logits = randn(8, VOCAB, device="cuda")
    ((waited, results),) = nccl.each(queue_behind_a_slow_kernel, [logits])
    assert not waited
    for result, options in zip(results, every_exchange(8), strict=True):
        assert_as_unsharded(result, logits, **options)


def replayed(shards, **options):
    """The result of one graph on each shard in turn."""
    shard, results = torch.zeros_like(shards[0]), []
    aiter_lite.distributed.sample(shard, **options)  # NCCL connects in its first collective, which cannot be captured
    torch.cuda.synchronize()
    torch.manual_seed(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        call = observed(shard, **options)
    assert call.error is None
    assert call.bytes_sent > 0
    for values in shards:
        shard.copy_(values)
        graph.replay()
        results.append([part.clone() for part in call.result])
    torch.cuda.synchronize()
    return results


def test_a_graph_follows_its_logits(nccl):
    steps = randn(3, 8, VOCAB, dtype=torch.bfloat16, device="cuda")
    for options in every_exchange(8):
        (results,) = nccl.each(replayed, [padded(steps)], **LAYOUT, **options)
        for result, logits in zip(results, steps, strict=True):
            assert_as_unsharded(result, logits, **options)


@pytest.mark.parametrize(("top_k", "kept"), [(10, 10), (0, 16)])
def test_each_replay_draws_afresh(nccl, top_k, kept):
    (results,) = nccl.each(replayed, [torch.zeros(400, 1, 16, device="cuda")], shard_sizes=[16], top_k=top_k)
    assert_follows(torch.cat([tokens for tokens, _ in results]), (torch.arange(16) < kept) / kept)
