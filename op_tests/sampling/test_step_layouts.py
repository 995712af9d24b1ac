"""The sampler's whole step gives the same bits in any layout, batch and dtype, and builds few modules."""

from unittest.mock import patch

import pytest
import torch
from support import backend_of, fork_python, output_of, randn
from vocab_support import (
    BATCH_SIZES,
    POISON_BYTE,
    assert_identical,
    checked_probs,
    checked_sample,
    checked_verify,
    map_tensors,
    random_edits,
    random_step,
    step_results,
)

from aiter_lite import LogitBias, sample, sampling_probs, token_logprobs, verify
from aiter_lite.core import dispatch


def poisoned_like(tensor, shape):
    return tensor.new_empty(shape).view(torch.uint8).fill_(POISON_BYTE).view(tensor.dtype)


def unaligned(tensor):
    return poisoned_like(tensor, (*tensor.shape[:-1], tensor.shape[-1] + 3))[..., 1:-2].copy_(tensor)


def strided(tensor):
    return poisoned_like(tensor, [2 * size for size in tensor.shape])[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def transposed(tensor):
    dims = list(reversed(range(tensor.dim())))
    return tensor.permute(dims).contiguous().permute(dims)


def tensors_of(step):
    found = []
    map_tensors(found.append, step)
    return found


@pytest.mark.contract
@pytest.mark.parametrize("layout", [unaligned, strided, transposed])
@pytest.mark.parametrize("vocab", [1003, 8200])
def test_any_strides_and_alignment_of_every_input(device, layout, vocab):
    step = random_step(4, vocab, device)
    step["slots"] = step["bitmask_rows"] = torch.tensor([2, 0, 3, 1], device=device)
    expected, moved = step_results(**step, check=True), map_tensors(layout, step)
    assert_identical(step_results(**moved), expected)
    assert_identical(step_results(**moved | {"logits": step["logits"]}), expected)
    assert_identical(step_results(**step | {"logits": moved["logits"]}), expected)
    assert_identical(tensors_of(moved), tensors_of(step))


@pytest.mark.contract
def test_a_strided_flat_bias_and_flat_drafts(device):
    logits, starts = randn(6, 50, device=device) * 9, torch.tensor([0, 4, 6], device=device)
    options = random_edits(2, 50, device, masks=6) | {"row_starts": starts, "max_drafts": 3}
    ids, values, lengths, _ = options["logit_bias"]
    options["logit_bias"] = LogitBias(ids.flatten(), values.flatten(), lengths, starts[:2] * 10)
    options["penalties"] = options["penalties"]._replace(rows=starts[:2] // 4)
    options["offset"], follows = torch.arange(6, device=device), logits.argmax(1).roll(1)
    expected = checked_verify(logits, follows, **options)
    assert_identical(checked_verify(strided(logits), strided(follows), **map_tensors(strided, options)), expected)


@pytest.mark.contract
@pytest.mark.parametrize("layout", [unaligned, strided, transposed])
def test_any_strides_and_alignment_of_every_output(device, layout):
    step = random_step(3, 2052, device)
    logits, drafts = step["logits"], step["drafts"]
    for call in [
        lambda out: sample(logits, seed=1, out=out),
        lambda out: [sampling_probs(logits, top_p=0.9, out=out and out[0])],
        lambda out: token_logprobs(logits[:, 0], drafts[:, 0], 4, out=out),
        lambda out: verify(logits, drafts, seed=1, out=out),
    ]:
        expected = call(None)
        out = tuple(layout(poisoned_like(result, result.shape)) for result in expected)
        call(out)
        assert_identical(out, expected)


@pytest.mark.contract
@pytest.mark.large
def test_any_batch_size(device):
    step = random_step(BATCH_SIZES[-2] + 1, 40004 if backend_of(device) != "cpu" else 1004, device)
    expected = step_results(**step, check=True)
    for size in (1, 2, *BATCH_SIZES[:-1]):
        part = map_tensors(lambda tensor, size=size: tensor[-size:], step)
        assert_identical(step_results(**part), [result[-size:] for result in expected])


@pytest.mark.contract
def test_leading_dimensions(device):
    logits, edits = randn(2, 3, 700, device=device).transpose(0, 1), random_edits(6, 700, device)
    flat, shaped = logits.reshape(6, 700), map_tensors(lambda tensor: tensor.unflatten(0, (3, 2)), edits)
    for options in (edits, shaped):
        assert_identical(checked_sample(logits, **options), checked_sample(flat, **edits))
        assert_identical([checked_probs(logits, **options)], [checked_probs(flat, **edits)])
    slots = torch.tensor([[5, 0], [1, 1], [3, 9]], device=device)
    assert_identical(checked_sample(logits, slots=slots, **edits), checked_sample(flat, slots=slots.flatten(), **edits))
    results = token_logprobs(logits, slots, 2)
    assert [result.shape for result in results] == [(3, 2, 3), (3, 2, 3), (3, 2)]
    assert_identical(results, token_logprobs(flat, slots.flatten(), 2))


@pytest.mark.contract
def test_no_requests(device):
    step = map_tensors(lambda tensor: tensor[:0], random_step(1, 40, device))
    assert {len(result) for result in step_results(**step)} == {0}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_same_bits_for_a_float32_copy(device, dtype):
    """On the device alone, since each dtype has its own modules."""
    for vocab, layout in [(1003, torch.clone), (20000, torch.clone), (20000, unaligned)]:
        step = random_step(8, vocab, device)
        logits = layout(step.pop("logits").to(dtype))
        assert_identical(step_results(logits, **step, check=True), step_results(logits.float(), **step))


def test_an_operator_has_at_most_two_modules_for_a_dtype(device):
    with patch.object(dispatch, "loaded", {}), patch.object(dispatch, "load", wraps=dispatch.load) as load:
        for requests, vocab, order in [(1, 7, "vllm"), (40, 9000, "sglang")]:
            step = random_step(requests, vocab, device) | {"order": order}
            edits = {name: step.pop(name) for name in ("bitmask", "logit_bias", "penalties")}
            for given in [{}, {"slots": step["top_k"] * 0}, edits, *({name: edits[name]} for name in edits)]:
                step_results(**step, **given)
    labels = [f"{name}-float32{edits}" for name in ("sample", "sampling_probs", "verify") for edits in ("", "-edits")]
    assert sorted(call.args[0].label for call in load.call_args_list) == sorted([*labels, "token_logprobs-float32"])


def test_a_row_whose_strengths_are_neutral_reads_no_counts():
    """The second row's counts lie in pages that cannot be read."""
    script = """
import ctypes, mmap, torch, aiter_lite
vocab = mmap.PAGESIZE
counts = torch.frombuffer(mmap.mmap(-1, 8 * vocab), dtype=torch.int32).view(2, vocab)
counts[0, 0] = 1
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(counts[1].data_ptr()), ctypes.c_size_t(4 * vocab), 0) == 0
penalties = aiter_lite.Penalties(counts, presence=torch.tensor([1.0, 0.0]))
print(aiter_lite.sample(torch.zeros(2, vocab), temperature=0, penalties=penalties)[0].tolist())
"""
    assert output_of(fork_python("-c", script)) == "[1, 0]\n"
