"""The samplers that `aiter-lite bench` times beside ours must get the same job. The peers are stand-ins that do it."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch
from support import needs_gpu

import aiter_lite
from aiter_lite.harness import timing
from aiter_lite.harness.measure import check_and_time
from aiter_lite.ops.sampling import reference
from aiter_lite.ops.sampling.rivals import race
from harness.test_bench import bench_json
from harness.test_bench_vocab import chosen  # noqa: F401 (a fixture)

SHAPE = "--batch 24 --vocab 96 --peaked --temperature 0.7"
BOTH, TOP_P, NO_FILTER, GREEDY = "--topk 5", "--topk 0 --top-p 0.6", "--topk 0 --top-p 1", "--topk 0 --temperature 0"


def column(option):
    return torch.as_tensor(option).reshape(-1, 1)


def kept(x, k=None, p=None):
    values, tokens = x.sort(descending=True, stable=True)
    if k is not None:
        values = values.masked_fill(torch.arange(x.shape[1]) >= column(k), -torch.inf)
    if p is not None:
        probs = values.softmax(-1)
        values = values.masked_fill((probs.cumsum(-1) - probs >= column(p)) & (column(p) < 1), -torch.inf)
    return values.scatter(-1, tokens, values)


def bits(words):
    return (words[:, :, None] >> torch.arange(32) & 1).flatten(1).bool()


class FlashInfer:
    """The functions of these classes have the names and parameters of the peers'."""

    def top_k(input, k, sorted=False, deterministic=False):
        return input.topk(k) if sorted else None

    def top_k_mask_logits(logits, top_k):
        return kept(logits, top_k)

    def softmax(logits, temperature=None):
        return (logits.float() / column(temperature)).softmax(-1)

    def top_k_renorm_probs(probs, top_k):
        return kept(probs.log(), top_k).softmax(-1)

    def top_p_renorm_probs(probs, top_p):
        return kept(probs.log(), None, top_p).softmax(-1)

    def sampling_from_probs(probs, *, seed, offset):
        assert (type(seed), type(offset)) == (int, int)
        noted.append(probs)
        return race(probs)[:, 0].int()

    def sampling_from_logits(logits, *, seed, offset):
        return FlashInfer.sampling_from_probs(logits.softmax(-1), seed=seed, offset=offset)

    def top_p_sampling_from_probs(probs, top_p, *, seed, offset):
        return FlashInfer.sampling_from_logits(kept(probs.log(), None, top_p), seed=seed, offset=offset)

    def top_k_top_p_sampling_from_logits(logits, top_k, top_p, *, seed, offset, top_k_max=None):
        return FlashInfer.sampling_from_logits(kept(logits, top_k, top_p), seed=seed, offset=offset)

    def top_k_top_p_sampling_from_probs(probs, top_k, top_p, *, filter_apply_order, seed, offset):
        assert filter_apply_order == "joint"
        return FlashInfer.sampling_from_logits(kept(kept(probs.log(), None, top_p), top_k), seed=seed, offset=offset)

    def chain_speculative_sampling(
        draft_probs,
        draft_token_ids,
        target_probs,
        maybe_output_accepted_token_num,
        maybe_output_emitted_draft_token_num,
        *,
        seed,
        offset,
    ):
        noted.append(target_probs.flatten(0, 1))
        return draft_token_ids, draft_probs


class Cake:
    def top_k_top_p_sampling_from_probs(probs, top_k, top_p, *, top_k_max, philox_seed, philox_offset):
        assert top_k.max() == top_k_max
        return FlashInfer.sampling_from_logits(kept(probs.log(), top_k, top_p), seed=philox_seed, offset=philox_offset)


class SGLang:
    def softmax(logits, temperatures):
        return (logits.float() / temperatures[:, None]).softmax(-1)

    def argmax(logits, *, index_dtype):
        noted.append(torch.nn.functional.one_hot(logits.argmax(-1), logits.shape[1]).float())
        return logits.argmax(-1)


class Vllm:
    def _apply_grammar_bitmask_kernel(
        logits_ptr,
        logits_stride,
        logits_indices_ptr,
        cu_num_logits_ptr,
        bitmask_ptr,
        bitmask_stride,
        vocab_size,
        MASK_STRIDE,
    ):
        assert (logits_stride, bitmask_stride, MASK_STRIDE) == (vocab_size, bitmask_ptr.shape[1], 1)
        assert cu_num_logits_ptr[logits_indices_ptr + 1].tolist() == list(range(1, len(logits_ptr) + 1))
        logits_ptr.masked_fill_(~bits(bitmask_ptr), -torch.inf)

    def apply_penalties(
        logits,
        expanded_idx_mapping,
        token_ids,
        expanded_local_pos,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        prompt_bin_mask,
        output_bin_counts,
    ):
        for row, (x, request, step) in enumerate(zip(logits, expanded_idx_mapping, expanded_local_pos, strict=True)):
            counts = output_bin_counts[request] + token_ids[row - step + 1 : row + 1].bincount(minlength=len(x))
            scale = repetition_penalty[request].where(bits(prompt_bin_mask)[request] | (counts > 0), 1)
            x *= torch.where(x > 0, 1 / scale, scale)
            x -= frequency_penalty[request] * counts + presence_penalty[request] * (counts > 0)

    def apply_temperature(logits, expanded_idx_mapping, temperature):
        logits /= temperature.where(temperature > 0, 1)[expanded_idx_mapping, None]

    def apply_top_k_top_p_triton(logits, k, p):
        assert logits.dtype == torch.float32
        return logits.copy_(kept(logits, k, p))

    def gumbel_sample(logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature, is_drafting):
        assert (len(seed), len(pos), is_drafting) == (len(logits), len(logits), False)
        if not temperature.any():
            return Vllm.greedy_argmax(logits)
        scaled = logits / temperature[expanded_idx_mapping, None] if apply_temperature else logits
        return FlashInfer.sampling_from_logits(scaled, seed=0, offset=0).long()

    def greedy_argmax(logits):
        return SGLang.argmax(logits, index_dtype=torch.int64)

    def compute_topk_scores(logits, num_logprobs, sampled_token_ids):
        assert sampled_token_ids.dtype == torch.int64
        return torch.cat([sampled_token_ids[:, None], logits.topk(num_logprobs).indices], 1)

    def rejection_sample(
        target_logits,
        draft_logits_cache,
        draft_sampled,
        cu_num_logits,
        pos,
        idx_mapping,
        expanded_idx_mapping,
        expanded_local_pos,
        temperature,
        seed,
        num_speculative_steps,
        *,
        skip_masked_vocab_blocks,
    ):
        assert (cu_num_logits[expanded_idx_mapping] + expanded_local_pos).tolist() == list(range(len(pos)))
        assert len(idx_mapping) == len(temperature) == len(seed) == len(cu_num_logits) - 1
        noted.append(target_logits.softmax(-1))
        q = draft_logits_cache and (draft_logits_cache.values / temperature[:, None, None]).softmax(-1)
        return draft_sampled.view(-1, num_speculative_steps + 1)[:, 1:], q


noted = []  # the distributions that the stand-ins drew from


@pytest.fixture
def stand_ins(monkeypatch):
    launches = {(rows, 1): Vllm._apply_grammar_bitmask_kernel for rows in (24, 72)}  # by Triton's grid
    gpu, sglang = "vllm.v1.worker.gpu", "sglang.kernels.ops.sampling"
    modules = {
        **dict.fromkeys(["flashinfer.sampling", "flashinfer.topk"], FlashInfer),
        "flashinfer.cake_sampling": Cake,
        **dict.fromkeys([sglang, f"{sglang}.softmax_jit", f"{sglang}.argmax_jit"], SGLang),
        **{f"{gpu}.sample.{name}": Vllm for name in ("gumbel", "greedy_argmax", "penalties", "logprob")},
        **dict.fromkeys([f"{gpu}.spec_decode.rejection_sampler_utils", "vllm.v1.sample.ops.topk_topp_triton"], Vllm),
        f"{gpu}.structured_outputs": SimpleNamespace(_apply_grammar_bitmask_kernel=launches),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return modules


@pytest.fixture
def job(chosen):  # noqa: F811
    """A case, its logits, its keyword arguments, and the calls of its peers and torch."""

    def job(op, flags):
        shape = SHAPE if op in ("sample", "sampling_probs", "verify") else SHAPE.partition(" --temp")[0]
        *_, case = chosen("--op", op, *shape.split(), *flags.split())
        inputs, outputs = case.inputs(), case.outputs()
        calls = {name: make() for name, make in case.peers(inputs, outputs).items()} | case.rivals(inputs, outputs)
        return case, inputs["logits"], case.keywords(inputs), calls

    return job


def unseeded(options):
    return {name: value for name, value in options.items() if name not in ("seed", "offset")}


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("form", ["", "--per-row --uint64-seeds"])
@pytest.mark.parametrize(
    ("flags", "peers"),
    [
        (BOTH, "vllm vllm_triton sglang flashinfer flashinfer_cake sglang+flashinfer_cake"),
        (TOP_P, "vllm vllm_triton sglang flashinfer sglang+flashinfer"),
        (NO_FILTER, "vllm vllm_gumbel sglang flashinfer flashinfer_logits sglang+flashinfer"),
        (GREEDY, "vllm vllm_argmax sglang"),
        (f"{BOTH} --edits", "vllm vllm_triton"),
        (f"{NO_FILTER} --edits", "vllm"),
        (f"{GREEDY} --edits", "vllm"),
    ],
)
def test_every_sampler_draws_from_our_distribution(job, flags, peers, form):
    _, logits, options, calls = job("sample", f"{flags} {form}")
    reference.check_sample(logits, *calls.pop("torch")(logits), **unseeded(options))
    assert list(calls) == peers.split()
    for name, call in calls.items():
        noted.clear()
        own = unseeded(options) | {"order": "sglang" if name == "sglang" else "vllm"}
        reference.check_sample(logits, call(logits.clone()), None, **own)
        if (name, flags) != ("sglang", NO_FILTER):  # which is plain torch
            torch.testing.assert_close(noted.pop(), aiter_lite.sampling_probs(logits, **own))


@pytest.mark.usefixtures("stand_ins")
def test_the_whole_step_ends_with_the_logprobs_of_its_token(job):
    _, logits, options, calls = job("sample", f"{BOTH} --edits --logprobs 3 --per-row")
    tokens, logprobs, *best = calls.pop("torch")(logits)
    reference.check_sample(logits, tokens, logprobs, **unseeded(options))
    reference.check_token_logprobs(logits, tokens, *best)
    assert list(calls) == ["vllm", "vllm_triton"]
    for call in calls.values():
        ids = call(logits.clone())
        assert ids.shape == (24, 4)
        reference.check_sample(logits, ids[:, 0], None, **unseeded(options))


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("probs", ["", "--draft-probs"])
@pytest.mark.parametrize("flags", [BOTH, NO_FILTER, f"{BOTH} --edits --per-row", GREEDY])
def test_every_verifier_gets_our_drafts_and_distributions(job, flags, probs):
    _, logits, options, calls = job("verify", f"{flags} {probs} --drafts 2")
    options = unseeded(options)
    drafts = options.pop("draft_tokens")
    torch.manual_seed(0)  # some draws reject no request's first draft
    tokens, counts = calls.pop("torch")(logits)
    reference.check_verify(logits, drafts, tokens, counts, **options)
    assert {1, 3} <= set(counts.tolist())
    if not probs or "--edits" in flags or flags == GREEDY:
        with pytest.raises(NotImplementedError):
            calls.pop("flashinfer")(logits)
    q = options.pop("draft_probs", None)
    for call in calls.values():
        given_drafts, given_q = call(logits.clone())
        assert given_drafts.tolist() == drafts.tolist()
        if flags != GREEDY:
            torch.testing.assert_close(given_q, q)
            torch.testing.assert_close(noted.pop().view(logits.shape), after_drafts(logits, drafts, options))


def after_drafts(logits, drafts, options):
    """Each row's distribution, by `sampling_probs`."""
    rows = []
    for step in range(logits.shape[1]):
        edits = {}
        if penalties := options.get("penalties"):
            counts = penalties.counts.scatter_add(1, drafts[:, :step], torch.ones_like(drafts, dtype=torch.int32))
            edits = {"bitmask": options["bitmask"][:, step], "penalties": penalties._replace(counts=counts)}
        rows.append(aiter_lite.sampling_probs(logits[:, step], **options | edits))
    return torch.stack(rows, 1)


@pytest.mark.usefixtures("stand_ins")
def test_the_other_operators_rivals_give_our_results(job):
    for op, flags, peers in [
        ("topk", BOTH, "flashinfer"),
        ("mask_logits", f"{BOTH} --top-p 1 --per-row", "vllm flashinfer"),
        ("sampling_probs", BOTH, "flashinfer"),
        ("token_logprobs", "--logprobs 3", "vllm"),
    ]:
        case, logits, _, calls = job(op, flags)
        ours = case.bind(case.inputs(), case.outputs())(logits)
        assert list(calls) == [*peers.split(), "torch"]
        for name, call in calls.items():
            torch.testing.assert_close(call(logits), ours[0] if (op, name) == ("token_logprobs", "vllm") else ours)


class OnAGpu(torch.Tensor):
    is_cuda = True


def test_a_peer_that_is_absent_or_fails_is_reported_and_the_others_are_timed(job, stand_ins, monkeypatch):
    def device_us(call, inputs):
        call(inputs[0].as_subclass(torch.Tensor))
        return 1.0

    def not_in_a_graph(*arguments):
        raise RuntimeError("not while capturing\nand more")

    case, *_ = job("sample", TOP_P)
    monkeypatch.setitem(sys.modules, "sglang.kernels.ops.sampling.softmax_jit", None)
    monkeypatch.setattr(Vllm, "apply_top_k_top_p_triton", not_in_a_graph)
    monkeypatch.setattr(timing, "device_us", device_us)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(type(case), "cycled", lambda *_: [case.inputs()["logits"].as_subclass(OnAGpu)])
    result = check_and_time(case, torch.device("cpu"), peers=True, thorough=False)
    assert list(result.device_us) == ["aiter_lite", "torch", "vllm", "sglang", "flashinfer"]
    assert list(result.peers_not_run) == ["vllm_triton", "sglang+flashinfer"]
    assert result.peers_not_run["vllm_triton"] == "RuntimeError: not while capturing"
    assert result.peers_not_run["sglang+flashinfer"].startswith("ModuleNotFoundError: ")


@needs_gpu
def test_a_peer_is_timed_in_a_graph_where_it_has_the_operator(stand_ins, capsys, monkeypatch):
    monkeypatch.setattr(Vllm, "apply_top_k_top_p_triton", lambda logits, k, p: logits)
    topk, mask = bench_json(capsys, "--op", "topk,mask_logits", "--batch", 3, "--vocab", 96, "--quick")
    assert set(topk["device_us"]) == {"aiter_lite", "torch", "flashinfer"}
    assert mask["peers_not_run"]["flashinfer"] == "NotImplementedError: it masks logits by top-k alone"
