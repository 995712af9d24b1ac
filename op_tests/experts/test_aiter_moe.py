"""aiter's calls before the experts' GEMMs. test_sorting.py has the results of `moe_sorting`."""

import pytest
import torch
from adapter_support import router_outputs, vllm_align_outputs
from support import is_untouched, poisoned, randint, randn

import aiter_lite as aiter
from aiter_lite.ops.experts import reference as reference_align
from aiter_lite.ops.routing import reference
from experts.test_align_errors import each, spoiled, strided

I32, F32 = torch.int32, torch.float32


@pytest.mark.contract
def test_fused_topk(device):
    hidden, logits = torch.empty(5, 3, device=device), randn(5, 64, device=device)
    weights, ids = aiter.fused_topk(hidden, logits, 4, True)
    assert (weights.dtype, ids.dtype, ids.shape) == (F32, I32, (5, 4))
    reference.check(logits, weights, ids, renormalize=True)
    own_weights, own_ids, _ = router_outputs(logits, 4)
    results = aiter.fused_topk(hidden, logits, 4, True, own_ids, own_weights)
    assert list(map(id, results)) == [id(own_weights), id(own_ids)]
    assert torch.equal(own_weights, weights)
    assert torch.equal(own_ids, ids)


@pytest.mark.contract
def test_outputs_may_have_the_spare_rows_that_aiter_gives_its_asm_kernel(device):
    logits = randn(8, 64, device=device)
    weights, ids, sources = router_outputs(logits, 4)
    aiter.topk_softmax_asm(weights, ids, sources[:5], logits[:5], True)
    reference.check(logits[:5], weights[:5], ids[:5], renormalize=True)
    assert is_untouched(weights[5:])
    assert is_untouched(ids[5:])
    cut = aiter.fused_topk(logits[:3], logits[5:], 4, True, ids, weights)
    reference.check(logits[5:], *cut, renormalize=True)
    assert torch.equal(cut[1], ids[:3])


@pytest.mark.contract
@pytest.mark.parametrize(("tokens", "experts", "block_size"), [(0, 3, 2), (2, 8, 4), (200, 5, 3), (90, 600, 1)])
def test_moe_align_block_size(device, tokens, experts, block_size):
    topk_ids = randint(-1, experts, tokens, 2, device=device).int()
    ids, blocks, total = vllm_align_outputs(topk_ids, experts, block_size)
    aiter.moe_align_block_size(topk_ids, experts, block_size, ids, blocks, token_nums := blocks.clone(), total)
    expected = reference_align.moe_align(topk_ids, experts, block_size)
    assert all(torch.equal(got, wanted[: len(got)]) for got, wanted in zip((ids, blocks, total), expected, strict=True))
    counts = topk_ids[topk_ids >= 0].bincount().tolist()
    left = [rest for count in counts for rest in range(count, 0, -block_size)]
    assert token_nums.tolist() == left + [0] * (len(blocks) - len(left))


def topk_arguments(device):
    weights, ids, _ = router_outputs(logits := randn(5, 64, device=device), 4)
    given = {"hidden_states": logits, "gating_output": logits, "topk": 4, "renormalize": True}
    return given | {"topk_ids": ids, "topk_weights": weights}, [weights, ids]


def align_arguments(device):
    given = {"topk_ids": randint(0, 8, 3, 2, device=device), "num_experts": 8, "block_size": 4}
    sizes = {"sorted_token_ids": 24, "experts_ids": 6, "token_nums": 6, "num_tokens_post_pad": 1}
    outputs = {name: poisoned(size, dtype=I32, device=device) for name, size in sizes.items()}
    return given | outputs, outputs.values()


def routes(device):
    given = {"topk_ids": randint(0, 8, 3, 2, device=device), "topk_weights": randn(3, 2, device=device)}
    return given | {"num_experts": 8, "num_local_tokens": torch.tensor([3], dtype=I32, device=device)}


def sorting_arguments(device):
    output, mask = poisoned(3, 6, dtype=F32, device=device), torch.ones(8, dtype=I32, device=device)
    defaults = {
        "block_size": 4,
        "dispatch_policy": 0,
        "return_local_topk_ids": False,
        "flat": False,
        "output_aux": False,
    }
    given = {"model_dim": 6, "moebuf_dtype": F32, "expert_mask": mask, "accumulate": True, "output": output}
    return routes(device) | defaults | given, [output]


def fwd_arguments(device):
    sizes = {"sorted_token_ids": 24, "sorted_expert_ids": 6, "num_valid_ids": 2}
    outputs = {name: poisoned(size, dtype=I32, device=device) for name, size in sizes.items()}
    outputs |= {name: poisoned(24, dtype=F32, device=device) for name in ("sorted_weights", "moe_buf")}
    mask = torch.ones(8, dtype=I32, device=device)
    return routes(device) | outputs | {"unit_size": 4, "local_expert_mask": mask}, outputs.values()


@each(
    [
        ("hidden_states", lambda x: x[:4], ValueError, "hidden_states must have a row for each row of gating_output"),
        ("hidden_states", lambda _: None, TypeError, "hidden_states must be a torch.Tensor, got NoneType"),
        ("topk", lambda _: 65, ValueError, "topk must be from 1 to 64"),
        ("renormalize", lambda _: "no", TypeError, "renormalize must be True or False"),
        ("topk_ids", lambda ids: ids[:4], ValueError, "topk_ids must have shape [5, 4]"),
        ("topk_weights", lambda w: w.tolist(), TypeError, "topk_weights must be a torch.Tensor, got list"),
    ]
)
def test_fused_topk_refuses(assert_refused, name, spoil, exception, message):
    assert_refused(aiter.fused_topk, topk_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        ("token_nums", lambda _: None, TypeError, "token_nums must be a torch.Tensor, got NoneType"),
        ("token_nums", lambda n: n.long(), TypeError, "token_nums must have dtype torch.int32"),
        ("token_nums", lambda n: n[1:], ValueError, "token_nums must have shape [6], got [5]"),
        ("experts_ids", lambda n: n[1:], ValueError, "experts_ids must have from 6 to 2^31 - 1 elements"),
    ]
)
def test_moe_align_block_size_refuses(assert_refused, name, spoil, exception, message):
    assert_refused(aiter.moe_align_block_size, align_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        *[
            (name, lambda _: True, ValueError, f"{name} is not supported, and must be False, got True")
            for name in ("return_local_topk_ids", "flat", "output_aux")
        ],
        ("topk_ids", lambda i: i.float(), TypeError, "topk_ids must have dtype torch.int32, torch.uint32 or"),
        ("topk_ids", lambda i: i[0], ValueError, "topk_ids must have shape [T, k]"),
        ("topk_ids", lambda i: i[:1].expand(2**24, 2), ValueError, "T below 2^24 and k from 1 to 127, got [16777216"),
        ("topk_ids", lambda i: i[:, :1].expand(3, 128), ValueError, "k from 1 to 127, got [3, 128]"),
        ("topk_weights", lambda w: w.half(), TypeError, "topk_weights must have dtype torch.float32"),
        ("topk_weights", lambda w: w[:, :1], ValueError, "topk_weights must have the shape of topk_ids, [3, 2]"),
        ("topk_weights", lambda w: w.repeat(2, 1), ValueError, "of topk_ids, [3, 2], got [6, 2]"),
        ("topk_weights", lambda w: w.to("meta"), ValueError, "topk_weights must be on the device of topk_ids"),
        ("expert_mask", lambda m: m.bool(), TypeError, "expert_mask must have dtype torch.int32, got torch.bool"),
        ("expert_mask", lambda m: m[1:], ValueError, "expert_mask must have shape [8], got [7]"),
        ("num_local_tokens", int, TypeError, "num_local_tokens must be a torch.Tensor, got int"),
        ("num_local_tokens", lambda n: n[:0], ValueError, "num_local_tokens must have one element"),
        ("block_size", lambda _: 0, ValueError, "block_size must be from 1 to"),
        ("model_dim", lambda _: -1, ValueError, "model_dim must be from 0 to"),
        ("moebuf_dtype", lambda _: I32, ValueError, "moebuf_dtype must be torch.float32, torch.float16 or"),
        ("dispatch_policy", lambda _: 3, ValueError, "dispatch_policy must be from 0 to 2, got 3"),
        ("accumulate", lambda _: None, TypeError, "accumulate must be True or False, got None"),
        ("output", lambda o: o[:2], ValueError, "output must have shape [3, 6] and dtype torch.float32, got [2, 6]"),
        ("output", lambda o: o.view(6, 3).T, ValueError, "output must be contiguous"),
    ]
)
def test_moe_sorting_refuses(assert_refused, name, spoil, exception, message):
    assert_refused(aiter.moe_sorting, sorting_arguments, spoiled(name, spoil), exception, message)


@each(
    [
        ("unit_size", lambda _: 0, ValueError, "unit_size must be from 1 to"),
        ("local_expert_mask", lambda m: m[1:], ValueError, "local_expert_mask must have shape [8], got [7]"),
        ("sorted_token_ids", lambda o: o[1:], ValueError, "sorted_token_ids must have from 24 to 2^31 - 1 elements"),
        ("sorted_weights", lambda o: o[1:], ValueError, "sorted_weights must have shape [24], got [23]"),
        ("sorted_weights", lambda o: o.view(I32), TypeError, "sorted_weights must have dtype torch.float32"),
        ("sorted_expert_ids", strided, ValueError, "sorted_expert_ids must be contiguous"),
        ("num_valid_ids", lambda o: o[1:], ValueError, "num_valid_ids must have shape [2], got [1]"),
        ("num_valid_ids", lambda o: o.long(), TypeError, "num_valid_ids must have dtype torch.int32"),
        ("moe_buf", lambda o: o.view(I32), TypeError, "moe_buf must have dtype torch.float32, torch.float16 or"),
        ("moe_buf", lambda _: None, TypeError, "moe_buf must be a torch.Tensor, got NoneType"),
    ]
)
def test_moe_sorting_fwd_refuses(assert_refused, name, spoil, exception, message):
    assert_refused(aiter.moe_sorting_fwd, fwd_arguments, spoiled(name, spoil), exception, message)


def test_moe_sorting_needs_every_weight_and_clears_no_input(assert_refused):
    def short(given):
        return {"topk_weights": given["topk_weights"][:2], "num_local_tokens": None}

    assert_refused(aiter.moe_sorting, sorting_arguments, short, ValueError, "topk_weights must have the shape of")
    message = "moe_buf must have memory of its own, got that of topk_weights"
    assert_refused(
        aiter.moe_sorting_fwd, fwd_arguments, lambda given: {"moe_buf": given["topk_weights"]}, ValueError, message
    )
