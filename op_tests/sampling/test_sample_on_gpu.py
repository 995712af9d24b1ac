"""Graphs, dependent launch, memory and older archs' code for the vocabulary operators, on a real GPU."""

import functools
from types import SimpleNamespace

import platforms
import pytest
import torch
from support import DTYPES, needs_gpu, output_of, randint, randn, start_python
from vocab_support import (
    BATCH_SIZES,
    PATHS,
    assert_identical,
    checked_sample,
    checked_topk,
    every_result,
    hard_rows,
    map_tensors,
    random_step,
    step_results,
)

from aiter_lite import (
    LogitBias,
    Penalties,
    mask_logits,
    pack_tokens,
    sample,
    sampling_probs,
    token_logprobs,
    topk,
    verify,
)

pytestmark = needs_gpu


def test_calls_queue_on_the_current_stream_and_do_not_wait():
    wanted, seeds = randn(4, 40000, device="cuda"), torch.arange(4, device="cuda")
    logits, expected = torch.zeros_like(wanted), every_result(wanted, seeds)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        every_result(logits, seeds)  # fills the stream's pool of memory, since the driver's allocator may wait
        torch.cuda._sleep(2_000_000_000)
        results = every_result(logits.copy_(wanted), seeds)
        assert not stream.query()
    stream.synchronize()
    assert_identical(results, expected)


def test_the_first_call_ever_can_be_captured(tmp_path):
    script = """
import torch, aiter_lite
from aiter_lite.ops.sampling.reference import Distribution
logits, graph = torch.zeros(4, 40000, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = aiter_lite.sample(logits, top_k=50)
for _ in range(3):
    logits.normal_()
    graph.replay()
    Distribution(logits, top_k=50).check_sample(*out)
print("replayed")
"""
    assert output_of(start_python("-c", script, AITER_LITE_CACHE=tmp_path)) == "replayed\n"


@pytest.mark.parametrize("rows", [1, BATCH_SIZES[1], BATCH_SIZES[-2] + 1])
def test_nothing_is_read_before_the_previous_kernel_ends(rows):
    """A slow kernel, which lets its successor start early where it can, writes the logits that the next one reads."""
    steps, vocab = 40, 40000
    sources = randn(steps, rows, vocab, device="cuda")
    masked, results = torch.zeros(rows, vocab, device="cuda"), []
    mask_logits(masked), topk(masked, 1), sample(masked, seed=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for step, logits in enumerate(sources):
            mask_logits(logits, top_p=0.9, out=masked)
            results.append(topk(masked, 1)[1][:, 0] if step % 2 else sample(masked, temperature=0, seed=0)[0])
    for _ in range(50):
        sources.normal_()
        graph.replay()
        assert torch.equal(torch.stack(results), sources.argmax(-1))


@pytest.mark.parametrize("filters", PATHS, ids=str)
def test_no_memory_beyond_the_outputs(filters):
    logits = randn(8, 151936, device="cuda")
    out = sample(logits, seed=1, **filters)
    torch.cuda.reset_peak_memory_stats()
    sample(logits, seed=1, out=out, **filters)
    mask_logits(logits, out=logits, **filters)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_the_whole_step_queues_on_the_current_stream_and_does_not_wait():
    step = random_step(4, 40000, "cuda")
    wanted, expected = step["logits"], step_results(**step, check=True)
    step["logits"] = torch.zeros_like(wanted)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step_results(**step), pack_tokens(step["drafts"], 40000)  # fills the stream's pool of memory
        torch.cuda._sleep(2_000_000_000)
        step["logits"].copy_(wanted)
        results, _ = step_results(**step), pack_tokens(step["drafts"], 40000)
        assert not stream.query()
    stream.synchronize()
    assert_identical(results, expected)


@pytest.mark.parametrize("requests", [1, 7, BATCH_SIZES[-2] + 1])
def test_a_replay_follows_every_tensor(requests):
    def step_of(seed):
        slots = (torch.arange(requests, device="cuda") + seed) % (requests + 1)  # some are out of range
        return random_step(requests, 20000, "cuda", seed) | {"slots": slots, "bitmask_rows": slots.flip(0)}

    captured, buffers = step_of(0), []
    map_tensors(buffers.append, captured)
    step_results(**captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step_results(**captured)
    for seed in range(1, 8):
        step, sources = step_of(seed), []
        map_tensors(sources.append, step)
        for buffer, source in zip(buffers, sources, strict=True):
            buffer.copy_(source)
        graph.replay()
        assert_identical(results, step_results(**step, check=True))


@pytest.mark.parametrize("rows", [1, BATCH_SIZES[1], BATCH_SIZES[-2] + 1])
def test_no_option_or_draft_is_read_before_the_previous_kernel_ends(rows):
    """Each kernel takes an input from the one just before it, which a replay finds holding the last replay's."""
    vocab = 40000
    logits, slots = randn(rows, 2, vocab, device="cuda"), torch.zeros(rows, dtype=torch.int32, device="cuda")
    first, seeds = logits[:, 0], torch.arange(vocab, device="cuda").view(torch.uint64)
    masks = randint(0, 2**31, vocab, 4, device="cuda").int()
    counts = randint(0, 2, 2 * vocab, device="cuda").int().as_strided((vocab, vocab), (1, 1))

    def chain(wait):
        results = []

        def then(function, *arguments, **options):
            result = function(*arguments, **options)
            results.extend(result if isinstance(result, tuple) else [result])
            wait()
            return result

        def slow_draw(seed):
            return then(sample, first, top_p=0.9, seed=seed)[0]

        then(token_logprobs, first, slow_draw(0), 5)
        drafts = slow_draw(1)[:, None]
        then(verify, logits, drafts, top_p=0.9, seed=1)
        then(verify, logits, drafts, draft_probs=then(sampling_probs, logits[:, 1:], top_p=0.9), seed=2)
        then(sample, first, slots=slow_draw(3), seed=seeds)
        then(sample, first, offset=slow_draw(4), seed=0)
        then(sampling_probs, first, top_k=slow_draw(5))
        then(sample, first, bitmask=masks, bitmask_rows=slow_draw(6), seed=0)
        then(sample, first, slots=slots, penalties=Penalties(counts, presence=9, rows=slow_draw(7)), seed=0)
        then(token_logprobs, then(mask_logits, first, top_p=0.9), slots, 1)
        return results

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain(lambda: None)
    for _ in range(30):
        logits.normal_()
        graph.replay()
        assert_identical(replayed, chain(torch.cuda.synchronize))


def test_the_whole_step_with_uint64_seeds_takes_no_memory_and_no_random_number():
    step = random_step(8, 151936, "cuda")
    logits, drafts, q, bitmask = (step.pop(name) for name in ("logits", "drafts", "q", "bitmask"))
    unseeded = {name: value for name, value in step.items() if name not in ("seed", "offset")}
    calls = [
        functools.partial(sample, logits[:, 0], bitmask=bitmask, **step),
        functools.partial(sampling_probs, logits[:, 0], bitmask=bitmask, **unseeded),
        functools.partial(token_logprobs, logits[:, 0], drafts[:, 0], 5),
        functools.partial(verify, logits, drafts, **step),
        functools.partial(verify, logits, drafts, draft_probs=q, **step),
    ]
    outputs, state = [call() for call in calls], torch.cuda.get_rng_state()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    for call, out in zip(calls, outputs, strict=True):
        call(out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["bitmask", "logit_bias"])
def test_an_allow_list_has_no_race(kind):
    calls, vocab, allowed = 10000, 151936, torch.arange(1024, device="cuda").expand(4, -1) * 148 + 77
    logits, top_k = randn(4, vocab, device="cuda"), torch.tensor([0, 0, 50, 1], device="cuda")
    options = {"top_k": top_k, "top_p": torch.tensor([1, 0.9, 0.9, 1], device="cuda"), "seed": 7}
    lifted = LogitBias(allowed, torch.full((4, 1024), 100.0, device="cuda"))
    options[kind] = pack_tokens(allowed, vocab) if kind == "bitmask" else lifted
    expected = checked_sample(logits, **options)
    assert torch.isin(expected[0], allowed).all()
    tokens, logprobs = (result.new_zeros(calls, 4) for result in expected)
    for out in zip(tokens, logprobs, strict=True):
        sample(logits, out=out, **options)
    assert_identical((tokens, logprobs), (result.expand(calls, -1) for result in expected))


def test_options_in_pinned_host_memory():
    """vLLM keeps its options there, and gives its kernels CUDA tensors that view them."""

    def in_host_memory(tensor):
        pinned = tensor.cpu().flatten().view(torch.uint8).pin_memory()
        interface = {"shape": (len(pinned),), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
        try:
            view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=pinned), device="cuda")
        except (RuntimeError, ValueError) as error:
            pytest.skip(f"torch cannot view pinned memory as a CUDA tensor: {error}")
        if view.data_ptr() != pinned.data_ptr():
            pytest.skip("torch copies pinned memory to the GPU")
        return view.view(tensor.dtype).view(tensor.shape)

    step = random_step(7, 40000, "cuda") | {"slots": torch.arange(7, device="cuda").flip(0)}
    inputs = {name: step.pop(name) for name in ("logits", "drafts", "q")}
    pinned = map_tensors(in_host_memory, step)
    results = step_results(**inputs, **pinned)
    assert_identical(results, step_results(**inputs, **step, check=True))


def test_more_rows_than_a_float_can_count():
    winners = torch.arange(2**24 + 3, device="cuda") % 3
    logits = torch.nn.functional.one_hot(winners).bfloat16()
    assert torch.equal(topk(logits, 1)[1][:, 0], winners)


@pytest.mark.parametrize(("arch", "dtype"), [(75, torch.float16), *((80, dtype) for dtype in DTYPES)], ids=str)
def test_the_code_for_archs_without_clusters_gives_the_same_bits(monkeypatch, arch, dtype):
    logits = hard_rows(70001, dtype, "cuda")[:, 1:]
    seeds = torch.arange(len(logits), device="cuda")
    expected = every_result(logits, seeds)
    platforms.ALL[f"as-sm_{arch}"].take_over(monkeypatch)
    checked_topk(logits, 50)
    checked_sample(logits, top_k=50, top_p=0.9)
    assert_identical(every_result(logits, seeds), expected)


def test_the_whole_step_gives_the_same_bits_without_clusters(monkeypatch):
    step = random_step(7, 70001, "cuda")
    expected = step_results(**step)
    platforms.ALL["as-sm_80"].take_over(monkeypatch)
    assert_identical(step_results(**step, check=True), expected)
