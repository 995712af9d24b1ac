"""The adapters beside vLLM's own binary and SGLang's own kernels, and each known difference from them.

Logits are float32 and free of ties. SGLang compiles for about 20 s for each shape, so its tests share few.
"""

import math

import pytest
import torch
from adapter_support import (
    assert_same_routing,
    by_id,
    every_third,
    hash_inputs,
    router_outputs,
    small_bias,
    vllm_align_outputs,
)
from support import INF, NAN, is_untouched, needs_gpu, poisoned, randn, token_expert_indices

from aiter_lite.compat import sglang, vllm
from aiter_lite.harness import vllm_library

pytestmark = needs_gpu

GPU, I32, TOKENS = "cuda", torch.int32, 33
RTOL = 1e-4  # the peers use the GPU's approximate exp and log


@pytest.fixture(scope="module")
def real_vllm():
    try:
        return vllm_library.operators()
    except ModuleNotFoundError:
        pytest.skip("needs vLLM")


@pytest.fixture(scope="module")
def real_sglang():
    return pytest.importorskip("sglang.kernels.ops.moe.moe_fused_gate")


def in_place(routers, logits, k, *arguments):
    """The outputs of each of some routers with vLLM's signature."""
    outputs = [router_outputs(logits, k) for _ in routers]
    for router, own in zip(routers, outputs, strict=True):
        router(*own, logits, *arguments)
    return outputs


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("experts", "k", "renormalize", "biased"),
    [
        (8, 2, True, False),
        (64, 8, False, False),
        (192, 8, True, True),
        (256, 8, True, False),
        (16, 4, True, True),
        (160, 8, True, True),
    ],
)
def test_vllm_topk_softmax_and_sigmoid(real_vllm, experts, k, renormalize, biased, score, padded):
    bias, padding = small_bias(experts, GPU) if biased else None, every_third(TOKENS, GPU) if padded else None
    routers = [getattr(library, f"topk_{score}") for library in (vllm, real_vllm)]
    scale = [2.5] if score == "sigmoid" else []
    ours, theirs = in_place(routers, randn(TOKENS, experts, device=GPU), k, renormalize, bias, *scale, padding)
    assert_same_routing(ours, theirs, RTOL)
    assert ours[2].tolist() == theirs[2].tolist()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("table_dtype", [None, I32, torch.int64], ids=str)
def test_vllm_topk_hash_softplus_sqrt(real_vllm, table_dtype, renormalize, padded):
    bias = None if table_dtype else small_bias(256, GPU)
    hashing = hash_inputs(TOKENS, 256, 6, GPU, table_dtype) if table_dtype else (None, None)
    padding = every_third(TOKENS, GPU) if padded else None
    routers = vllm.topk_hash_softplus_sqrt, real_vllm.topk_softplus_sqrt
    ours, theirs = in_place(routers, randn(TOKENS, 256, device=GPU), 6, renormalize, 1.5, bias, *hashing, padding)
    assert_same_routing(ours, theirs, RTOL)
    if not (table_dtype or padded):
        assert ours[2].tolist() == theirs[2].tolist()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "best", "k", "renormalize", "scoring_func"),
    [(256, 8, 4, 8, True, 1), (256, 8, 4, 8, True, 0), (160, 8, 3, 6, False, 1), (384, 1, 1, 8, True, 1)],
)
def test_vllm_grouped_topk(real_vllm, experts, groups, best, k, renormalize, scoring_func, padded):
    logits, padding = randn(TOKENS, experts, device=GPU), every_third(TOKENS, GPU) if padded else None
    scores = logits if scoring_func else logits.sigmoid()
    arguments = (scores, groups, best, k, renormalize, 2.5, small_bias(experts, GPU), scoring_func, padding)
    ours, theirs = vllm.grouped_topk(*arguments), real_vllm.grouped_topk(*arguments)
    assert [part.dtype for part in ours] == [part.dtype for part in theirs]
    assert_same_routing(by_id(*ours), by_id(*theirs), RTOL)


def random_routes(tokens, k, experts):
    """Distinct ids in each row, or -1 in a padded one."""
    topk_ids = randn(tokens, experts, device=GPU).topk(k).indices.int()
    return topk_ids.masked_fill(every_third(tokens, GPU)[:, None], -1)


def upper_half(experts):
    return (torch.arange(experts, dtype=I32, device=GPU) - experts // 2).clamp(min=-1)


def aligned(library, topk_ids, experts, block_size, expert_map=None):
    outputs = vllm_align_outputs(topk_ids, experts, block_size)
    scatter_idx = poisoned(topk_ids.numel(), 1, dtype=I32, device=GPU)
    library.moe_align_block_size(topk_ids, experts, block_size, *outputs, expert_map, scatter_idx)
    return [*outputs, scatter_idx]


def sorted_within_experts(sorted_token_ids, expert_ids, total, block_size):
    used = sorted_token_ids[: total.item()]
    owners = expert_ids.long().repeat_interleave(block_size)[: len(used)]
    return torch.cat([used[(owners * 2**32 + used).argsort()], sorted_token_ids[len(used) :]])


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("tokens", "k", "experts", "block_size"), [(1, 8, 256, 64), (33, 2, 8, 16), (64, 8, 256, 64), (4097, 8, 128, 32)]
)
def test_vllm_moe_align_block_size(real_vllm, tokens, k, experts, block_size, mapped):
    arguments = (random_routes(tokens, k, experts), experts, block_size, upper_half(experts) if mapped else None)
    ours, theirs = aligned(vllm, *arguments), aligned(real_vllm, *arguments)
    for own, other in zip(ours[1:], theirs[1:], strict=True):
        assert torch.equal(own, other)
    assert torch.equal(ours[0], sorted_within_experts(*theirs[:3], block_size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given", ["nothing", "ids", "ids and map"])
def test_vllm_moe_sum(real_vllm, given, dtype):
    slots = (randn(TOKENS, 8, 512, device=GPU) * 4).round().to(dtype)  # small integers, so every sum is exact
    topk_ids = None if given == "nothing" else random_routes(TOKENS, 8, 64)
    expert_map = upper_half(64) if given == "ids and map" else None
    ours, theirs = (poisoned(TOKENS, 512, dtype=dtype, device=GPU) for _ in range(2))
    vllm.moe_sum(slots, ours, topk_ids, expert_map)
    real_vllm.moe_sum(slots, theirs, topk_ids, expert_map)
    assert torch.equal(ours, theirs)


def test_vllm_differs_in_leaving_token_expert_indices_unwritten_with_a_table(real_vllm):
    routers, hashing = (vllm.topk_hash_softplus_sqrt, real_vllm.topk_softplus_sqrt), hash_inputs(TOKENS, 256, 6, GPU)
    ours, theirs = in_place(routers, randn(TOKENS, 256, device=GPU), 6, True, 1.5, None, *hashing, None)
    assert ours[2].tolist() == token_expert_indices(TOKENS, 6)
    assert is_untouched(theirs[2])


def test_vllm_differs_in_dividing_by_a_negative_sum(real_vllm):
    scores = -randn(TOKENS, 256, device=GPU).sigmoid()
    arguments = (scores, 8, 4, 8, True, 2.5, small_bias(256, GPU), 0, None)
    ours, theirs = by_id(*vllm.grouped_topk(*arguments)), by_id(*real_vllm.grouped_topk(*arguments))
    picked = scores.gather(1, ours[1].long())
    assert_same_routing(ours, (2.5 * picked, theirs[1]))
    assert_same_routing(theirs, (2.5 * picked / picked.sum(-1, keepdim=True), ours[1]), RTOL)


def test_vllm_differs_in_its_order_within_an_expert(real_vllm):
    """Its order comes from a race among hundreds of positions for each expert."""
    arguments = (random_routes(4097, 16, 128), 128, 64)
    ours = aligned(vllm, *arguments)
    assert torch.equal(ours[0], sorted_within_experts(*ours[:3], 64))
    assert not all(torch.equal(aligned(real_vllm, *arguments)[0], ours[0]) for _ in range(10))


def test_vllm_differs_in_zeroing_a_softmax_row_for_one_nan(real_vllm):
    logits = torch.tensor([[0, NAN, -INF, math.log(2), -INF, math.log(5), -INF, -INF]], device=GPU)
    ours, theirs = in_place((vllm.topk_softmax, real_vllm.topk_softmax), logits, 2, True, None, None)
    assert_same_routing(ours, (torch.tensor([[5 / 7, 2 / 7]]), torch.tensor([[5, 3]])))
    assert (theirs[0].tolist(), theirs[1].tolist()) == ([[0, 0]], [[0, 1]])


def test_vllm_differs_in_ranking_saturated_sigmoids(real_vllm):
    logits = torch.tensor([[0.0, 20, 0, 30, 0, 40, 0, 0]], device=GPU)
    ours, theirs = in_place((vllm.topk_sigmoid, real_vllm.topk_sigmoid), logits, 2, True, None, 1.0, None)
    halves = torch.tensor([[0.5, 0.5]])
    assert_same_routing(ours, (halves, torch.tensor([[5, 3]])))
    assert_same_routing(theirs, (halves, torch.tensor([[1, 3]])))


SCALED = {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": True}
GROUPED = {"num_expert_group": 8, "topk_group": 4}
CAPPED = {"scoring_func": "softmax", "renormalize": False, "moe_softcapping": 2.0}
# Experts, topk, whether there is a bias, and options. SGLang has a CUDA kernel for the first six, and Triton's for
# the rest. The first two share one build.
SGLANG_ROUTERS = {
    "deepseek-v3": (256, 8, True, SCALED | GROUPED),
    "unscaled shared slot": (256, 9, True, GROUPED | {"num_fused_shared_experts": 1, "routed_scaling_factor": 2.5}),
    "scaled shared slots": (160, 10, True, SCALED | {"num_fused_shared_experts": 2}),
    "deepseek-v4": (256, 6, True, SCALED | {"scoring_func": "sqrtsoftplus"}),
    "qwen3": (128, 8, False, {"scoring_func": "softmax"}),
    "biased softmax": (128, 8, True, {"scoring_func": "softmax", "renormalize": False}),
    "capped softmax": (8, 3, True, CAPPED),
    "sigmoid ignores the cap": (16, 4, True, {"moe_softcapping": 0.5}),
    "groups without a bias": (64, 6, False, GROUPED | {"scoring_func": "softmax"}),
}


@pytest.mark.parametrize(("experts", "topk", "biased", "options"), SGLANG_ROUTERS.values(), ids=list(SGLANG_ROUTERS))
def test_sglang_moe_fused_gate(real_sglang, experts, topk, biased, options):
    arguments = (randn(TOKENS, experts, device=GPU), small_bias(experts, GPU) if biased else None, topk)
    ours, theirs = sglang.moe_fused_gate(*arguments, **options), real_sglang.moe_fused_gate(*arguments, **options)
    assert [part.dtype for part in ours] == [part.dtype for part in theirs]
    assert_same_routing(ours, theirs, RTOL)


@pytest.mark.parametrize("valid", [0, 20, 100])
def test_sglang_num_token_non_padded(real_sglang, valid):
    experts, topk, _, options = SGLANG_ROUTERS["unscaled shared slot"]
    arguments = (randn(TOKENS, experts, device=GPU), small_bias(experts, GPU), topk)
    options = options | {"num_token_non_padded": torch.tensor([valid], dtype=I32, device=GPU)}
    ours, theirs = sglang.moe_fused_gate(*arguments, **options), real_sglang.moe_fused_gate(*arguments, **options)
    assert_same_routing(ours, theirs, RTOL)


def test_sglang_differs_in_leaving_kimi_k3s_picks_unranked(real_sglang):
    logits, bias = randn(TOKENS, 896, device=GPU), small_bias(896, GPU)
    ours, theirs = sglang.moe_fused_gate(logits, bias, 16), real_sglang.moe_fused_gate(logits, bias, 16)
    assert_same_routing(by_id(*ours), by_id(*theirs), RTOL)
    ranked = (logits.double().sigmoid() + bias).topk(16).indices.tolist()
    assert ours[1].tolist() == ranked
    assert theirs[1].tolist() != ranked


def test_sglang_differs_in_capping_minus_infinity(real_sglang):
    logits, bias = torch.full((TOKENS, 8), -INF, device=GPU), torch.zeros(8, device=GPU)
    logits[:, 5] = 0
    ours, theirs = (library.moe_fused_gate(logits, bias, 3, **CAPPED) for library in (sglang, real_sglang))
    ids, revived = torch.tensor([[5, 0, 1]] * TOKENS), math.exp(-CAPPED["moe_softcapping"])
    assert_same_routing(ours, (torch.tensor([[1.0, 0, 0]] * TOKENS), ids))
    assert_same_routing(theirs, (torch.tensor([[1, revived, revived]] * TOKENS) / (1 + 7 * revived), ids), RTOL)


# Sparse attention's top-k. The peers leave a row's indices in any order.
WIDTH, TOPK, PAGE = 8192, 512, 64
STARTS, LENGTHS = [0, 5, 130, 64, 1001, 3, 4000, 17], [8192, 0, 1, 511, 512, 513, 4099, 7000]
ROWS = len(LENGTHS)


@pytest.fixture(scope="module")
def real_vllm_topk():
    try:
        return vllm_library.operators("_C")
    except ModuleNotFoundError:
        pytest.skip("needs vLLM")


@pytest.fixture(scope="module")
def real_sglang_v2():
    return pytest.importorskip("sglang.kernels.ops.attention.dsv4.topk")


def distinct_scores():
    """New ones for each call, since SGLang writes to them."""
    return randn(ROWS, WIDTH, device=GPU).argsort().float() / 1024 - 4


def ints(numbers):
    return torch.tensor(numbers, dtype=I32, device=GPU)


def shuffled_pages():
    return randn(ROWS * WIDTH // PAGE, device=GPU).argsort().int().view(ROWS, -1)


def assert_same_indices(libraries, write):
    """`write(library, scores, out)` fills `out`."""
    ours, theirs = (poisoned(ROWS, TOPK, dtype=I32, device=GPU) for _ in libraries)
    for library, out in zip(libraries, (ours, theirs), strict=True):
        write(library, distinct_scores(), out)
    assert torch.equal(ours == -1, theirs == -1)
    assert torch.equal(ours.sort().values, theirs.sort().values)


def test_vllm_top_k_per_row_prefill(real_vllm_topk):
    starts, ends = ints(STARTS), ints(STARTS) + ints(LENGTHS)

    def write(library, scores, out):
        library.top_k_per_row_prefill(scores, starts, ends, out, ROWS, WIDTH, 1, TOPK)

    assert_same_indices((vllm, real_vllm_topk), write)


@pytest.mark.parametrize(("next_n", "shape"), [(1, [8]), (1, [8, 1]), (2, [4]), (2, [4, 2])], ids=str)
def test_vllm_top_k_per_row_decode(real_vllm_topk, next_n, shape):
    lengths = ints(LENGTHS[-math.prod(shape) :]).view(shape)

    def write(library, scores, out):
        library.top_k_per_row_decode(scores, next_n, lengths, out, ROWS, WIDTH, 1, TOPK)

    assert_same_indices((vllm, real_vllm_topk), write)


@pytest.mark.parametrize("max_seq_len", [WIDTH, 4096])
@pytest.mark.parametrize("name", ["persistent_topk", "cooperative_topk"])
def test_vllm_persistent_and_cooperative_topk(real_vllm_topk, name, max_seq_len):
    if name == "cooperative_topk" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("vLLM's needs sm_90 or sm_100")
    workspace = torch.zeros(1 << 20, dtype=torch.uint8, device=GPU)

    def write(library, scores, out):
        getattr(library, name)(scores, ints(LENGTHS), out, workspace, TOPK, max_seq_len)

    assert_same_indices((vllm, real_vllm_topk), write)


@pytest.mark.parametrize("starts", [None, STARTS], ids=["from 0", "from starts"])
def test_sglang_fast_topk(starts):
    def write(library, scores, out):
        out.copy_(library.fast_topk(scores, ints(LENGTHS), TOPK, starts and ints(starts)))

    assert_same_indices((sglang, pytest.importorskip("sglang.kernels.ops.attention.fast_topk")), write)


@pytest.mark.parametrize("compared", ["slots", "positions beside slots", "positions alone"])
def test_sglang_topk_transform_paged_v2(real_sglang_v2, compared):
    lengths, table = ints(LENGTHS), None if compared == "positions alone" else shuffled_pages()

    def write(library, scores, out):
        first, raw = (torch.empty_like(out), out) if compared == "positions beside slots" else (out, None)
        library.topk_transform_paged_v2(scores, lengths, table, first, PAGE, library.plan_topk_v2(lengths), raw)

    assert_same_indices((sglang, real_sglang_v2), write)


def test_sglang_topk_transform_ragged_v2(real_sglang_v2):
    options = {"row_starts": ints(STARTS), "out_offsets": ints(STARTS) * 3 + 7}

    def write(library, scores, out):
        library.topk_transform_ragged_v2(scores, ints(LENGTHS), out_indices=out, **options)

    assert_same_indices((sglang, real_sglang_v2), write)


def test_sglang_topk_transform_packed_v2(real_sglang_v2):
    options = {"row_starts": ints(STARTS), "row_to_batch": ints([0, 0, 1, 1, 1, 5, 2, 2])}

    def write(library, scores, out):
        library.topk_transform_packed_v2(scores, ints(LENGTHS), shuffled_pages(), out, PAGE, **options)

    assert_same_indices((sglang, real_sglang_v2), write)
