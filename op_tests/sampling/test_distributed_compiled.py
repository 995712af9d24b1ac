"""aiter_lite.distributed.sample in one graph, collective included."""

import pytest
import torch
from distributed_support import Ranks, assert_as_unsharded, split
from support import randn
from tracing.test_compile import compiled, each_backend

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
