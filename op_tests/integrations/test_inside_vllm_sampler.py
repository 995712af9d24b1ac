"""vLLM's own samplers and their state, with the plugin. scripts/test-vllm sets them up."""

import contextlib
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from engine_support import edited
from inside_support import DEVICE, in_engine, nothing_is_refused, on_cpu, randn  # noqa: F401

from aiter_lite.integrations.vllm import sampler as plugin
from aiter_lite.ops.sampling.reference import Distribution

pytestmark = in_engine("vllm")

GPU, VOCABULARY, PROMPT, OUTPUT = "vllm.v1.worker.gpu", 100, [3, 4, 5], [7, 7, 9]
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "presence_penalty": 0.4}
BIAS = {"logit_bias": {3: 2.0, 7: 2.5, 20: -1.0}}
LACKING = [
    {"allowed_token_ids": [3, 7, 9, 20, 50]},
    {"min_tokens": 5, "stop_token_ids": [7]},
    {"_bad_words_token_ids": [[9, 3]]},
]
SEEDED = {"seed": -5, "temperature": 0.8, "top_k": 30, "top_p": 0.95, "min_p": 0.01} | PENALTIES | BIAS


class Engine:
    """A sampler with these requests, each past the same prompt and output. Their slots run backwards."""

    def __init__(self, requests, runner="gpu", drafts=0, method="standard", **options):
        from vllm import SamplingParams

        rows, device = len(requests), torch.device(DEVICE)
        config = SimpleNamespace(reasoning_config=None, speculative_config=None)
        if runner == "gpu":
            state = import_module(f"{GPU}.states").RequestState(rows, 16, 64, drafts, VOCABULARY, device)
            kind, options = (
                import_module(f"{GPU}.sample.sampler").Sampler,
                options | {"num_speculative_tokens": drafts + 1},
            )
        else:
            state = import_module("vllm.v1.worker.cpu.states").CPURequestState(rows, 16, 64, VOCABULARY, device)
            kind = import_module("vllm.v1.worker.cpu.sampler").CPUSampler
        self.sampler, self.checker, self.slots = kind(config, rows, VOCABULARY, device, state, **options), None, []
        for number, request in enumerate(requests):
            state.add_request(str(number), len(PROMPT), PROMPT + OUTPUT, len(PROMPT + OUTPUT), 8)
            self.slots.append(state.req_id_to_index[str(number)])
            self.sampler.add_request(self.slots[-1], SamplingParams(**request))
        if runner == "gpu":
            state.apply_staged_writes()
            self.sampler.apply_staged_writes()
        if drafts:
            unused = dict.fromkeys(["enable_adaptive_verification", "fly_entropy_threshold", "fly_entropy_top_k"], 0)
            spec = SimpleNamespace(num_speculative_tokens=drafts, rejection_sample_method=method, **unused)
            self.checker = import_module(f"{GPU}.spec_decode.rejection_sampler").RejectionSampler(
                self.sampler, spec, device
            )
        model, speculator = SimpleNamespace(head_dtype=torch.float32), SimpleNamespace(draft_logits=None)
        own = {"sampler": self.sampler, "rejection_sampler": self.checker, "speculator": speculator}
        plugin.load(SimpleNamespace(**own, model_config=model, device=device))

    def step(self, logits, position=6, drafts=None):
        """`drafts` has a list for each request, and `logits` a row more than that."""
        batches, lists = import_module(f"{GPU}.input_batch"), drafts or [[]] * len(self.slots)
        batch = batches.InputBatch.make_dummy(
            len(lists), len(logits), batches.InputBuffers(len(lists), 64, logits.device)
        )
        counts = np.array([len(each) + 1 for each in lists])
        batch.idx_mapping_np, batch.cu_num_logits_np = np.array(self.slots), np.cumsum([0, *counts], dtype=np.int32)
        local = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        tensors = {
            "idx_mapping": batch.idx_mapping_np,
            "expanded_idx_mapping": batch.idx_mapping_np.repeat(counts),
            "expanded_local_pos": local,
            "cu_num_logits": batch.cu_num_logits_np,
            "logits_indices": np.arange(len(logits)),
            "positions": position + local.astype(np.int64),
            "input_ids": np.array([token for each in lists for token in [OUTPUT[-1], *each]], np.int32),
            "seq_lens": (position + counts).astype(np.int32),
        }
        for name, values in tensors.items():
            setattr(batch, name, torch.from_numpy(values).to(DEVICE))
        with torch.inference_mode():
            return (self.checker if drafts else self.sampler)(logits, batch)


@contextlib.contextmanager
def plain_vllm():
    module, checker = import_module(f"{GPU}.sample.sampler"), import_module(f"{GPU}.spec_decode.rejection_sampler")
    owners = {"sample": module.Sampler, "compute_topk_scores": module, "_verify": checker.RejectionSampler}
    with contextlib.ExitStack() as stack:
        for name, owner in owners.items():
            stack.enter_context(patch.object(owner, name, getattr(owner, name).__wrapped__))
        yield


def favouring_seen(rows, dtype=torch.float32):
    logits = randn(rows, VOCABULARY)
    logits[:, PROMPT + OUTPUT] += 3
    return logits.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # Triton's interpreter cannot rank bfloat16
@pytest.mark.parametrize("lacking", [{}, *LACKING])
def test_greedy_tokens_and_logprobs_are_vllms(lacking, dtype):
    kinds = [{}, PENALTIES, BIAS, PENALTIES | BIAS, lacking, lacking | PENALTIES | BIAS]
    engine = Engine([{"temperature": 0, "logprobs": 3} | kind for kind in kinds for _ in range(4)])
    logits = favouring_seen(24, dtype)
    ours = engine.step(passed := logits.clone())
    with plain_vllm():
        theirs = engine.step(logits)
    assert torch.equal(passed, logits)
    assert torch.equal(ours.sampled_token_ids, theirs.sampled_token_ids)
    assert (ours.sampled_token_ids.flatten() != logits.argmax(1)).sum() > 4
    for name in ("logprobs", "selected_token_ranks"):
        torch.testing.assert_close(*(getattr(each.logprobs_tensors, name) for each in (ours, theirs)))


@pytest.mark.parametrize("runner", ["gpu", pytest.param("cpu", marks=on_cpu)])
@pytest.mark.parametrize("filters", [{"top_k": 6, "top_p": 0.9}, {"min_p": 0.3, "top_p": 0.8}])
def test_tokens_follow_the_edited_and_filtered_distribution(runner, filters):
    request, logits = {"temperature": 0.7} | filters, favouring_seen(1)
    request |= PENALTIES | BIAS if runner == "gpu" else {}  # the wheel lacks the CPU sampler's kernels for them
    engine = Engine([request] * 16, runner)
    tokens = torch.cat([engine.step(logits.repeat(16, 1), 6 + more).sampled_token_ids for more in range(40)]).cpu()
    assert (tokens.dtype, tokens.shape) == (torch.int64, (640, 1))
    row = edited(logits[0].cpu(), request, PROMPT, OUTPUT, "vllm")
    expected = Distribution(row[None], temperature=0.7, order="vllm", **filters)
    kept = int(expected.most)
    counts = tokens.flatten().bincount(minlength=VOCABULARY)[expected.tokens[0, :kept]]
    means = expected.exponents[0, :kept].softmax(0) * len(tokens)
    assert (counts.sum(), 1 < kept <= 6) == (len(tokens), True)
    assert ((counts - means) ** 2 / means).sum() < 36  # chi-square, with at most 5 degrees of freedom: p = 1e-6


@pytest.mark.parametrize("runner", ["gpu", pytest.param("cpu", marks=on_cpu)])
@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_modes_in_a_mixed_batch(runner, mode):
    requests = [{"temperature": 0, "logprobs": 0}, {"temperature": 0.5, "top_k": 3, "logprobs": 0}]
    logits = randn(2, VOCABULARY)
    output = Engine(requests, runner, logprobs_mode=mode).step(passed := logits.clone())
    tokens = output.sampled_token_ids
    assert torch.equal(passed, logits)
    assert tokens[0] == logits[0].argmax()
    assert tokens[1] in logits[1].topk(3).indices
    if mode.startswith("processed"):
        logits[1] = (logits[1] / 0.5).where(logits[1] >= logits[1].topk(3).values[-1], -torch.inf)
    expected = logits.log_softmax(1) if mode.endswith("logprobs") else logits
    torch.testing.assert_close(output.logprobs_tensors.logprobs, expected.gather(1, tokens))


def test_the_sampling_mask_holds_the_token():
    logits = randn(2, VOCABULARY)
    output = Engine([{"top_k": 3}, {"top_k": 5}], return_sampling_mask=True).step(logits)
    masks = output.sampling_mask_tensors
    assert masks.counts.tolist() == [3, 5]
    assert masks.token_ids[1].tolist() == sorted(logits[1].topk(5).indices.tolist())
    assert output.sampled_token_ids[1] in masks.token_ids[1]


class Doubling:
    """A custom logits processor, for the requests with this stop token."""

    def __init__(self):
        self.slots = set()

    def add_request(self, slot, parameters):
        self.slots |= {slot} if parameters.stop_token_ids == [1] else set()
        return slot in self.slots

    def apply_staged_writes(self): ...

    def apply(self, logits, context):
        logits[[row for row, slot in enumerate(context.expanded_idx_mapping.tolist()) if slot in self.slots]] *= 2
        return logits


@pytest.mark.parametrize("seeded", [SEEDED, {"seed": 2**63 - 1}, SEEDED | LACKING[2]])
@pytest.mark.parametrize("engine", ["usual", "custom processor", "other verification"])
def test_a_seeded_request_gets_the_same_tokens_in_any_batch(seeded, engine):
    logits = favouring_seen(3, torch.bfloat16)

    def tokens(*neighbours):
        own = {
            "custom processor": {"custom_logits_processors": [Doubling()]},
            "other verification": {"drafts": 1, "method": "block"},
        }
        sampler, row = Engine([*neighbours, seeded], **own.get(engine, {})), len(neighbours)
        batch = logits.roll(row, 0)[: row + 1]
        return [int(sampler.step(batch, position).sampled_token_ids[row]) for position in range(6, 18)]

    alone = tokens()
    assert len(set(alone)) > 2
    for neighbour in ({"temperature": 0}, {"top_k": 2, "logprobs": 1}, {"stop_token_ids": [1]}, *LACKING):
        assert tokens(neighbour, PENALTIES) == alone
    if engine == "other verification":  # which draws a batch with drafts, so vLLM must draw this one too
        with plain_vllm():
            assert tokens() == alone


@pytest.mark.parametrize("lacking", [{}, LACKING[2]])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_greedy_drafts_are_checked_as_by_vllm(lacking, mode):
    request = {"temperature": 0, "logprobs": 2} | PENALTIES | BIAS | lacking
    logits, drafts = favouring_seen(11), [[3, 3, 3], [], [7, 50], [3, 7]]
    logits[:3, 3] += 4
    engine = Engine([request] * 4, drafts=3, logprobs_mode=mode)
    ours = engine.step(logits, drafts=drafts)
    with plain_vllm():
        theirs = engine.step(logits, drafts=drafts)
    assert ours.num_sampled.tolist() == theirs.num_sampled.tolist()
    assert ours.num_sampled.max() > 1 or lacking
    for got, expected, count in zip(ours.sampled_token_ids, theirs.sampled_token_ids, ours.num_sampled, strict=True):
        assert torch.equal(got[:count], expected[:count])
    torch.testing.assert_close(ours.logprobs_tensors.logprobs, theirs.logprobs_tensors.logprobs)


def test_a_seeded_request_gets_the_same_text_with_and_without_drafts():
    engine, logits = Engine([{"seed": 1, "top_k": 50}, {"top_p": 0.5}], drafts=2), randn(3, VOCABULARY)
    text = [int(engine.step(logits[[j, j]], 6 + j).sampled_token_ids[0]) for j in range(3)]
    for drafts, accepted in [(text[:2], 2), ([text[0], text[1] + 1], 1), ([], 0)]:
        output = engine.step(logits[[*range(len(drafts) + 1), 0, 1]], drafts=[drafts, [5]])
        assert output.sampled_token_ids[0, : output.num_sampled[0]].tolist() == text[: accepted + 1]
