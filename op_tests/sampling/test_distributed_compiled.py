"""aiter_lite.distributed.sample in one graph, collective included."""

import pytest
import torch
from distributed_support import Ranks, assert_as_unsharded, split
from support import randn
from tracing.test_compile import compiled, each_backend
from vocab_support import random_edits

import aiter_lite

pytestmark = pytest.mark.slow
VOCAB = 61


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, device):
    size, backend = (2, "gloo") if device.type == "cpu" else (1, "nccl")
    with Ranks(size, backend, tmp_path_factory.mktemp("ranks") / "store") as ranks:
        yield ranks


def from_one_graph(shards, backend, **options):
    graph, results = compiled(lambda shard: aiter_lite.distributed.sample(shard, **options), backend), []
    for step, shard in enumerate(shards):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results.append(graph(shard))
    return results


@each_backend
@pytest.mark.parametrize(
    "options",
    [{"top_k": 3, "seed": 1}, {"top_k": 5, "seed": 1, "raw_logprobs": True}, {"top_p": 0.9, "seed": 1}],
    ids=str,
)
def test_any_rows_give_the_whole_rows_tokens(ranks, device, backend, options):
    sizes = [40, VOCAB - 40] if ranks.size == 2 else [VOCAB]
    batches = [randn(rows, VOCAB, device=device, seed=rows) for rows in (7, 2, 33)]
    shards = zip(*(split(logits, sizes) for logits in batches), strict=True)
    for results in ranks.each(from_one_graph, list(shards), backend=backend, shard_sizes=sizes, **options):
        for result, logits in zip(results, batches, strict=True):
            assert_as_unsharded(result, logits, **options)


def from_graphs(shard, every_options, **layout):
    return [compiled(aiter_lite.distributed.sample)(shard, **layout, **options) for options in every_options]


def test_slots_and_edits(ranks, device):
    sizes = [40, VOCAB - 40] if ranks.size == 2 else [VOCAB]
    logits, slots = randn(7, VOCAB, device=device), torch.arange(-1, 6, device=device)
    common = {"top_k": 9, "slots": slots, "seed": (-slots[:5]).view(torch.uint64), "raw_logprobs": True}
    every_options = [common, common | random_edits(5, VOCAB, device, masks=7) | {"order": "sglang"}]
    for results in ranks.each(from_graphs, split(logits, sizes), every_options=every_options, shard_sizes=sizes):
        for result, options in zip(results, every_options, strict=True):
            assert_as_unsharded(result, logits, **options)
