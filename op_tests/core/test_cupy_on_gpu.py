"""CuPy arrays go in and come out, with no copy, on CuPy's current stream."""

import gc

import pytest
import torch
from adapter_support import every_third, hash_inputs, router_outputs, small_bias
from support import assert_same_bits, checked, is_untouched, needs_gpu, poisoned, randn, refuses

import aiter_lite as aiter
from aiter_lite.ops.sampling import reference as reference_sampling

cupy = pytest.importorskip("cupy")
pytestmark = needs_gpu
SLEEP = r"""extern "C" __global__ void sleep() { for (long long end = clock64() + 1000000000; clock64() < end;); }"""


def copied(value):
    """An array in CuPy's own memory."""
    return cupy.asarray(value.cpu().numpy()) if isinstance(value, torch.Tensor) else value


def tensors(*arrays):
    assert all(type(array) is cupy.ndarray for array in arrays)
    return [torch.tensor(array.get()) for array in arrays]


def each_operator():
    x, bias, padding = randn(9, 64), small_bias(64, "cpu"), every_third(9, "cpu")
    weights, ids, sources = router_outputs(x, 4)
    tokens, table = hash_inputs(9, 64, 4, "cpu")
    return [
        (aiter.route, (x.half(), 4), {"is_padding": padding, "index_dtype": torch.uint32}),
        (aiter.route, (x, 4), {"hash_table": table, "token_ids": tokens, "num_valid": torch.tensor(5)}),
        (aiter.gate, (x[:3], randn(16, 64), 4), {"linear_bias": bias[:16], "return_logits": True}),
        (aiter.gate, (randn(300, 64), randn(16, 64), 4), {}),
        (aiter.route_and_align, (x, 4, 16), {"expert_map": torch.arange(64).flip(0), "is_padding": padding}),
        (aiter.route_and_align, (randn(300, 64), 4, 16), {}),
        (aiter.topk_sigmoid, (weights, ids, x), {}),
        (aiter.topk_softmax, (weights, ids, sources, x, True), {}),
        (aiter.topk_gating, (weights, ids, x, bias), {}),
        (aiter.grouped_topk, (x, weights, ids, 4, 2, True), {}),
        (aiter.biased_grouped_topk, (x, bias, weights, ids, 4, 2, True), {}),
        (aiter.biased_grouped_topk_hip, (x, bias, weights, ids, 4, 2, True), {}),
        (aiter.moe_fused_gate, (x, bias, weights, ids, 4, 2, 4, 0), {}),
        (aiter.topk_softmax_asm, (weights, ids, sources, x, True), {}),
        (aiter.moe_align, (table, 64, 16), {"expert_map": torch.arange(64).flip(0)}),
        (aiter.moe_align, (table, 64, 16), {"return_positions": True}),
        (aiter.moe_sum, (randn(9, 4, 64), x), {}),
        (aiter.moe_sum, (x,), {"weights": randn(50, 4), "positions": table, "addend": randn(50, 64)}),
        (aiter.fused_topk, (x, x, 4, True), {}),
        (aiter.moe_align_block_size, (table, 64, 1, *(table.flatten().clone() for _ in range(3)), tokens[:1]), {}),
        (aiter.moe_sorting, (table, randn(50, 4), 64, 8, torch.float16), {"num_local_tokens": tokens[:1]}),
        (aiter.topk, (x, 5), {"largest": False}),
        (aiter.topk, (x[:0], 5), {}),
        (aiter.sample, (x,), {"temperature": x[:, 0].abs(), "top_k": 20, "seed": tokens}),
        (aiter.sample, (x[0],), {"seed": 3}),
        (aiter.top_k_sampling, (x, 1), {}),
        (aiter.mask_logits, (x,), {"top_p": 0.5}),
        (aiter.sampling_probs, (x,), {"top_k": 5, "slots": torch.arange(9).flip(0)}),
        (aiter.token_logprobs, (x, x.argmin(-1), 3), {}),
        (aiter.verify, (x.view(3, 3, 64), x.argmax(-1).view(3, 3)[:, :2]), {"top_k": 2, "seed": 3}),
        (aiter.pack_tokens, (table, 64), {}),
        (aiter.greedy_sample, (tokens, x), {}),
        (aiter.ragged_topk, (x, 5, tokens), {"page_table": table, "page_size": 16}),
        (aiter.topk_plain, (x, ids, weights, 4), {}),
        (aiter.top_k_per_row_prefill, (x, tokens // 4, tokens, ids, weights, 9, 64, 1, 4), {}),
        (aiter.top_k_per_row_decode, (x, 1, tokens, ids, 9, 64, 1, 4), {}),
    ]


@pytest.mark.parametrize(
    ("operator", "given", "options"), each_operator(), ids=lambda part: getattr(part, "__name__", "")
)
def test_an_operator_gives_what_it_gives_for_tensors(operator, given, options):
    def everything(convert):
        arguments = [convert(value) for value in given]
        results = operator(*arguments, **{name: convert(value) for name, value in options.items()})
        results = () if results is None else results if isinstance(results, tuple) else (results,)
        return [value for value in (*arguments, *results) if hasattr(value, "shape")]

    expected = everything(lambda value: value.cuda() if isinstance(value, torch.Tensor) else value)
    for got, wanted in zip(tensors(*everything(copied)), expected, strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())


def test_strided_views_are_used_in_place():
    logits = randn(50, 128, device="cuda")
    weights, ids = (copied(poisoned(50, 6, dtype=dtype, device="cpu")) for dtype in (torch.float32, torch.int32))
    source, out = copied(logits.T.contiguous()).T[:, ::2], (weights[:, 1:5], ids[:, 1:5])
    expected = checked(logits[:, ::2], 4)
    torch.cuda.reset_peak_memory_stats()
    used = (torch.cuda.max_memory_allocated(), cupy.get_default_memory_pool().total_bytes())
    results = aiter.route(source, 4, out=out)
    assert (torch.cuda.max_memory_allocated(), cupy.get_default_memory_pool().total_bytes()) == used
    assert list(map(id, results)) == list(map(id, out))
    weights, ids = tensors(weights, ids)
    assert_same_bits((weights[:, 1:5], ids[:, 1:5]), [part.cpu() for part in expected])
    assert is_untouched(weights[:, ::5])


def test_masking_in_place_and_results_that_own_their_memory():
    logits = randn(4, 1000)
    array = copied(logits)
    values, indices = aiter.topk(array, 10)
    assert aiter.mask_logits(array, top_k=10, out=array) is array
    gc.collect()
    reused = [torch.full((4, 10), 7, device="cuda") for _ in range(8)]
    reference_sampling.check_topk(logits, *tensors(values, indices))
    assert tensors(array)[0].isfinite().sum(-1).tolist() == [10] * 4
    assert indices.data.ptr not in [tensor.data_ptr() for tensor in reused]


def test_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    logits = randn(4, 1000, dtype=torch.bfloat16)
    values, indices = aiter.topk(copied(logits.view(torch.int16)).view(bfloat16), 10)
    assert values.dtype == bfloat16
    values, indices = tensors(values.view(cupy.int16), indices)
    reference_sampling.check_topk(logits, values.view(torch.bfloat16), indices)


def test_a_router_sees_updates_of_its_bias():
    logits, bias = cupy.zeros((3, 64), cupy.float32), cupy.zeros(64, cupy.float32)
    router = aiter.Router(64, 1, score="sigmoid", bias=bias)
    bias.set(torch.eye(64)[17].numpy())
    assert router(logits)[1].tolist() == [[17]] * 3


@pytest.mark.parametrize(
    "make", [lambda: cupy.cuda.Stream(non_blocking=True), lambda: cupy.cuda.Stream.null, lambda: cupy.cuda.Stream.ptds]
)
def test_a_call_queues_on_cupys_stream_and_does_not_wait(make):
    wanted = randn(64, 64, device="cuda")
    expected, source, logits = checked(wanted, 4), copied(wanted), cupy.zeros((64, 64), cupy.float32)
    (sleep := cupy.RawKernel(SLEEP, "sleep")).compile()
    with torch.cuda.stream(other := torch.cuda.Stream()), make() as stream:
        aiter.route(logits, 4)  # so that the allocator has memory for this stream
        torch.cuda.synchronize()
        sleep((1,), (1,), ())
        logits.data.copy_from_device_async(source.data, source.nbytes, stream)
        results = aiter.route(logits, 4)
        assert not stream.done
        assert torch.cuda.current_stream() == other
        assert_same_bits(tensors(*results), [part.cpu() for part in expected])


def test_cupys_graph_capture():
    wanted = randn(64, 64, device="cuda")
    expected, logits = checked(wanted, 4), cupy.zeros((64, 64), cupy.float32)
    out = aiter.route(logits, 4)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        aiter.route(logits, 4, out=out)
        graph = stream.end_capture()
        logits.set(wanted.cpu().numpy())
        graph.launch()
        assert_same_bits(tensors(*out), [part.cpu() for part in expected])


def test_cupys_graph_capture_takes_route_and_align_and_refuses_gate():
    wanted, logits = randn(8, 64, device="cuda"), cupy.zeros((8, 64), cupy.float32)
    expected, out = aiter.route_and_align(wanted, 4, 16), aiter.route_and_align(logits, 4, 16)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            aiter.route_and_align(logits, 4, 16, out=out)
            with refuses(RuntimeError, "gate needs scratch memory, so a call on CuPy arrays cannot be captured"):
                aiter.gate(logits, logits, 4, out=out[:2])
        finally:
            graph = stream.end_capture()
        logits.set(wanted.cpu().numpy())
        graph.launch()
        assert all(map(torch.equal, tensors(*out), [part.cpu() for part in expected]))


def test_errors_name_the_argument():
    logits = cupy.zeros((4, 64), cupy.float32)
    with refuses(ValueError, "logits must have no negative stride, got (-256, 4)"):
        aiter.route(logits[::-1], 4)
    with refuses(TypeError, "logits must have dtype torch.float32, "):
        aiter.route(cupy.zeros((4, 64)), 4)
    with refuses(TypeError, "out[0] must be a torch.Tensor, got ndarray"):
        aiter.route(logits, 4, out=(logits.get(), logits))
    with refuses(TypeError, "bias must be a torch.Tensor, got ndarray"):
        aiter.route(randn(4, 64, device="cuda"), 4, bias=logits[0])
