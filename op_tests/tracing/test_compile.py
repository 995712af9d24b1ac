"""How calls behave in a traced graph. test_compile_operators.py has a case for each public operator."""

import os
import threading

import pytest
import torch
from support import POISON, fork_python, is_untouched, needs_gpu, output_of, poisoned, randn, refuses
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from aiter_lite import (
    Penalties,
    Router,
    gate,
    jit,
    mask_logits,
    moe_align,
    moe_sum,
    pack_tokens,
    route,
    route_and_align,
    sample,
    sampling_probs,
    token_logprobs,
    topk,
    verify,
)
from aiter_lite.compat import vllm
from aiter_lite.core import dispatch

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker of pytest starts a pool of compilers

F32, I32, I64 = torch.float32, torch.int32, torch.int64
EXPERTS, K = 16, 2
ROWS = (7, 2, 333)  # the first equals no other size, or torch would give the two one symbol

each_backend = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=True, **options)


def assert_identical(got, expected):
    for own, wanted in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if wanted is None:
            assert own is None
            continue
        assert (own.dtype, own.shape, own.requires_grad) == (wanted.dtype, wanted.shape, wanted.requires_grad)
        bits = {2: torch.int16, 4: I32, 8: I64}.get(own.itemsize, own.dtype)
        assert torch.equal(own.detach().view(bits), wanted.detach().view(bits))


def assert_one_graph_acts_as_eager(function, make_inputs, backend="aot_eager", rows=ROWS):
    """Compares the results, and all that is in the inputs afterwards."""
    graph = compiled(function, backend)
    for step, count in enumerate(rows):
        inputs, eager_inputs = make_inputs(count), make_inputs(count)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.manual_seed(step)
            results = graph(*inputs)
        torch.manual_seed(step)
        assert_identical((results, inputs), (function(*eager_inputs), eager_inputs))


def forget_modules(monkeypatch):
    """Returns the dict that notes each module that is called from now on."""
    loaded = {}
    monkeypatch.setattr(dispatch, "loaded", loaded)
    return loaded


def logits_on(device):
    return lambda rows: [randn(rows, EXPERTS, device=device, seed=rows)]


def routing(logits, **options):
    return route(logits, K, renormalize=True, **options)


def layer(logits):
    """With `decode`, reaches every op."""
    weights, ids = routing(logits)
    total, weight = torch.empty_like(logits), torch.eye(EXPERTS, device=logits.device).flip(0)
    moe_sum(logits.unsqueeze(-2).expand(*ids.shape, -1), total, ids)
    fused = gate(logits, weight, K, renormalize=True), route_and_align(logits, K, 4, renormalize=True)
    return weights, ids, moe_align(ids, EXPERTS, 4), total, fused, sample(logits, top_k=5)


def decode(logits):
    best = topk(logits, 3)[1]
    allowed, drafted = torch.atleast_2d(pack_tokens(best, EXPERTS)), logits.reshape(-1, 1, EXPERTS).expand(-1, 3, -1)
    tokens, _ = sample(logits, bitmask=allowed, penalties=Penalties(prompt_mask=allowed, repetition=2.0))
    verdicts = verify(drafted, best.reshape(-1, 3)[:, :2], top_k=2)
    return token_logprobs(logits, tokens, 2), sampling_probs(logits, bitmask=allowed), verdicts


@pytest.mark.sweep
@each_backend
@pytest.mark.parametrize("shape", [(0,), (), (3, 1)], ids=str)
def test_any_leading_dimensions(device, backend, shape):
    assert_one_graph_acts_as_eager(layer, lambda _: [randn(*shape, EXPERTS, device=device)], backend, rows=[None])


@pytest.mark.sweep
@each_backend
@pytest.mark.parametrize("shape", [(0,), (), (3, 1), (2, 3)], ids=str)
def test_a_samplers_step_with_any_leading_dimensions(device, backend, shape):
    assert_one_graph_acts_as_eager(decode, lambda _: [randn(*shape, EXPERTS, device=device)], backend, rows=[None])


@each_backend
@pytest.mark.parametrize("call", [layer, decode])
def test_an_unbacked_row_count_also_covers_one_row_and_none(device, backend, call):
    def inputs(rows):
        logits = randn(rows, EXPERTS, device=device)
        torch._dynamo.decorators.mark_unbacked(logits, 0)
        return [logits]

    assert_one_graph_acts_as_eager(call, inputs, backend, rows=(7, 1, 0, 33))


@each_backend
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_outputs_sliced_inside_the_graph(device, backend, mode):
    def call(logits, weights, ids, wide):
        routing(logits, out=(weights[1:-1, 1 : K + 1], ids[1:-1, 1 : K + 1]))
        inner = wide[1:, 2 : EXPERTS + 2]
        mask_logits(inner, top_k=3, out=inner)

    def inputs(rows):
        buffers = [poisoned(rows + 3, K + 3, dtype=dtype, device=device)[1:] for dtype in (F32, I32)]
        return [randn(rows, EXPERTS, device=device), *buffers, randn(rows + 4, EXPERTS + 5, device=device)]

    with mode():
        assert_one_graph_acts_as_eager(call, inputs, backend)


@each_backend
def test_outputs_that_share_a_workspace(device, backend):
    def call(logits, workspace):
        return routing(logits, out=(workspace[:, 1 : K + 1].view(F32), workspace[:, K + 2 : 2 * K + 2]))

    def inputs(rows):
        return [randn(rows, EXPERTS, device=device), poisoned(rows, 9, dtype=I32, device=device)]

    assert_one_graph_acts_as_eager(call, inputs, backend)


@each_backend
def test_the_fused_operators_write_to_given_outputs(device, backend):
    def call(hidden, weight, weights, ids, *aligned):
        logits = gate(hidden, weight, K, renormalize=True, return_logits=True, out=(weights[:, :K], ids[:, :K]))[2]
        route_and_align(-logits, K, 1, renormalize=True, out=(weights[:, K:], ids[:, K:], *aligned))

    def inputs(rows):
        depth = 24 + 8 * rows  # one graph serves every hidden size too
        routed = [poisoned(rows, 2 * K, dtype=dtype, device=device) for dtype in (F32, I32)]
        aligned = [poisoned(length, dtype=I32, device=device) for length in (rows * K, rows * K, 1)]
        return [randn(rows, depth, device=device), randn(EXPERTS, depth, device=device, seed=1), *routed, *aligned]

    assert_one_graph_acts_as_eager(call, inputs, backend)


@each_backend
def test_strided_arguments_and_the_gaps_between_them(device, backend):
    logits = randn(EXPERTS, 7, device=device).t()
    buffers = [poisoned(9, 5, dtype=dtype, device=device) for dtype in (F32, I64)]
    out = tuple(buffer[1:-1, 1 : K + 1] for buffer in buffers)

    def call(logits, out):
        return moe_align(routing(logits, out=out)[1].t(), EXPERTS, 4)

    aligned = compiled(call, backend)(logits, out)
    expected = routing(logits, index_dtype=I64)
    assert_identical((out, aligned), (expected, moe_align(expected[1].t(), EXPERTS, 4)))
    for buffer in buffers:
        assert all(map(is_untouched, (buffer[0], buffer[-1], buffer[:, :1], buffer[:, K + 1 :])))


@each_backend
def test_masking_in_place_leaves_earlier_readers_alone(device, backend):
    def call(logits):
        before = logits * 2
        return before, mask_logits(logits, top_k=3, out=logits) * 2

    assert_one_graph_acts_as_eager(call, logits_on(device), backend)


@each_backend
def test_a_clone_of_an_output_outlives_the_next_write(device, backend):
    def call(logits, weights, ids):
        first = routing(logits, out=(weights, ids))[1].clone()
        routing(-logits, out=(weights, ids))
        masked = mask_logits(logits, top_k=5, out=logits).clone()
        logits.mul_(2)
        return first, masked

    def inputs(rows):
        return [randn(rows, EXPERTS, device=device), *(poisoned(rows, K, dtype=t, device=device) for t in (F32, I32))]

    assert_one_graph_acts_as_eager(call, inputs, backend)


@pytest.mark.slow
def test_outputs_that_the_graph_allocates_are_not_copied(device):
    def call(logits):
        return moe_align(routing(logits)[1], EXPERTS, 4), sample(logits, seed=1)

    _, (code,) = run_and_get_code(compiled(call, "inductor"), randn(7, EXPERTS, device=device))
    assert code.count("_opaque.default(") >= 3
    assert "_fused" not in code  # as Inductor names each kernel of its own


@each_backend
def test_a_checkpoint_repeats_an_unseeded_draw(device, backend):
    def draw(logits):
        tokens = sample(logits)[0]
        return logits.gather(-1, tokens[:, None]).sum(), tokens

    logits = torch.zeros(64, EXPERTS, device=device, requires_grad=True)
    loss, tokens = compiled(lambda x: checkpoint(draw, x, use_reentrant=False), backend)(logits)
    loss.backward()
    assert torch.equal(logits.grad.argmax(-1), tokens)


@each_backend
def test_inputs_that_require_grad(device, backend):
    def call(leaf):
        logits = leaf * 2
        return layer(logits), mask_logits(logits, top_k=3, out=logits)

    assert_one_graph_acts_as_eager(call, lambda rows: [randn(rows, EXPERTS, device=device).requires_grad_()], backend)


@each_backend
@pytest.mark.parametrize("training", [False, True])
def test_each_unseeded_draw_is_fresh(device, backend, training):
    # Only a graph with a backward pass has its equal subexpressions merged.
    graph = compiled(lambda logits: (sample(logits)[0], sample(logits)[0], logits * 2), backend)
    logits = torch.zeros(64, EXPERTS, device=device, requires_grad=training)
    assert len({tuple(tokens.tolist()) for _ in range(2) for tokens in graph(logits)[:2]}) == 4


@each_backend
def test_integer_options_may_change_within_one_graph(device, backend):
    def call(logits, seed, offset, k):
        return sample(logits, seed=seed, offset=offset, top_k=k), topk(logits, k)

    graph, logits = compiled(call, backend), randn(33, EXPERTS, device=device)
    for step, options in enumerate([(2**63 - 1, 100, 5), (9, 101, 6), (2**40, 2**33, 12)]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_identical(graph(logits, *options), call(logits, *options))


def test_a_changed_float_is_not_stale(device):
    def call(logits, number):
        return routing(logits, scale=number), sample(logits, temperature=number, seed=3)

    graph, logits = compiled(call), randn(7, EXPERTS, device=device)
    for number in (0.5, 2.5):
        assert_identical(graph(logits, number), call(logits, number))


def test_a_generator_breaks_the_graph_but_draws_as_in_eager(device, monkeypatch):
    def call(logits, generator):
        return sample(logits * 2, generator=generator)

    load, traced = jit.load, []
    monkeypatch.setattr(jit, "load", lambda spec: traced.append(torch.compiler.is_dynamo_compiling()) or load(spec))
    forget_modules(monkeypatch)
    logits = randn(33, EXPERTS, device=device)
    got, expected = (f(logits, torch.Generator(device).manual_seed(5)) for f in (compiled(call, fullgraph=False), call))
    assert_identical(got, expected)
    assert traced == [False]


def test_a_router_made_inside_the_graph(device):
    assert_one_graph_acts_as_eager(lambda logits: Router(EXPERTS, K, renormalize=True)(logits), logits_on(device))


BAD_TENSORS = [
    (lambda x, bad: routing(x, out=(x[:, :K] * 2, bad)), ValueError, "out[1] must have shape [7, 2]"),
    (lambda x, bad: vllm.topk_softmax(bad, bad[:, :K] + 1, None, x, True), TypeError, "topk_weights must have dtype"),
    (lambda x, bad: vllm.apply_top_k_top_p(x, bad, None), ValueError, "k must have shape [7], a value for each row"),
    (lambda x, bad: moe_align(x, EXPERTS, 4), TypeError, "topk_ids must have dtype torch.int32, torch.uint32 or"),
    (lambda x, bad: gate(x, x, K, out=(x[:, :K] * 2, bad)), ValueError, "out[1] must have shape [7, 2], a row"),
    (lambda x, bad: route_and_align(x, K, 4, expert_map=bad), ValueError, "expert_map must have shape [16]"),
    (lambda x, bad: moe_sum(x[:, None], bad), TypeError, "output must have the dtype of input, torch.float32"),
]


@pytest.mark.parametrize(("call", "exception", "message"), BAD_TENSORS, ids=[case[2] for case in BAD_TENSORS])
def test_a_running_graph_names_the_callers_arguments(device, call, exception, message):
    bad = poisoned(7, 3, dtype=I32, device=device)
    with refuses(exception, message):
        compiled(lambda x, bad: (call(x, bad), x + 1))(randn(7, EXPERTS, device=device), bad)
    assert (bad == POISON).all()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_tracing_names_the_callers_arguments(device, fullgraph):
    graph = compiled(lambda logits, flags: routing(logits, is_padding=flags), fullgraph=fullgraph)
    with refuses(RuntimeError if fullgraph else ValueError, "is_padding must be on the device of logits"):
        graph(randn(7, EXPERTS, device=device), torch.zeros(7, dtype=torch.bool, device="meta"))


def test_a_graph_refuses_more_places_than_int32_can_number(device):
    def call(ids, *outputs):
        vllm.moe_align_block_size(ids, EXPERTS, 2**30, *outputs)

    outputs = [poisoned(1, dtype=I32, device=device) for _ in range(3)]
    with refuses(ValueError, "of padding must fit 2147483647 places"):
        compiled(call)(torch.zeros(7, K, dtype=I32, device=device), *outputs)


class Layer(torch.nn.Module):
    def forward(self, logits):
        return layer(logits)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict, monkeypatch, tmp_path):
    loaded = forget_modules(monkeypatch)
    sizes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Layer(), (randn(7, EXPERTS, device=device),), dynamic_shapes=sizes, strict=strict)
    assert not loaded
    torch.export.save(program, tmp_path / "layer.pt2")
    logits, results = randn(33, EXPERTS, device=device), []
    for call in (torch.export.load(tmp_path / "layer.pt2").module(), layer):
        torch.manual_seed(0)
        results.append(call(logits))
    assert_identical(*results)


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_another_thread_stays_eager_during_tracing(device, tracer):
    logits, results = randn(7, EXPERTS, device=device), []

    def eager_call():
        results.append(layer(logits)[:-1])
        with refuses(ValueError, "logits must be on the CPU or a GPU"):  # an op would accept these
            routing(logits.to("meta"))
        results.append("refused")

    def interrupt():
        thread = threading.Thread(target=eager_call)
        thread.start()
        thread.join()

    class Interrupted(torch.nn.Module):
        def forward(self, x):
            interrupt()
            return x + 1

    if tracer == "export":
        torch.export.export(Interrupted(), (logits,), strict=False)
    else:
        compiled(layer, lambda graph, _: interrupt() or graph)(logits)
    assert results[1:] == ["refused"]
    assert_identical(results[0], layer(logits)[:-1])


COLD_START = """
import os, sys, torch, aiter_lite
from pathlib import Path

assert "torch._dynamo" not in sys.modules
device, backend = sys.argv[1:]
cache = Path(os.environ["AITER_LITE_CACHE"])

def step(logits):
    weights, ids = aiter_lite.route(logits, 2)
    return weights, ids, *aiter_lite.moe_align(ids, 16, 4)

def compile_while_cold(graph, inputs):
    assert not list(cache.glob("*/*.so"))
    return torch._dynamo.lookup_backend(backend)(graph, inputs)

graph = torch.compile(step, backend=compile_while_cold, fullgraph=True, dynamic=True)
for rows in (7, 2, 333):
    logits = torch.randn(rows, 16, device=device)
    print(all(map(torch.equal, graph(logits), step(logits))))
    torch.compiler.set_stance("fail_on_recompile")
print(sorted(library.stem for library in cache.glob("*/*.so")))
"""


@each_backend
def test_a_cold_cache_is_filled_when_the_graph_first_runs(device, backend, tmp_path):
    lines = output_of(fork_python("-c", COLD_START, device, backend, AITER_LITE_CACHE=tmp_path)).splitlines()
    assert lines == ["True", "True", "True", "['module_align', 'module_topk']"]


@needs_gpu
@pytest.mark.slow
def test_each_replay_of_a_cuda_graph_draws_afresh(monkeypatch):
    graph = compiled(lambda logits: (sample(logits)[0], sample(logits)[0]), "inductor", mode="reduce-overhead")
    logits, draws = torch.zeros(64, EXPERTS, device="cuda"), set()
    for step in range(6):
        if step == 3:
            loaded = forget_modules(monkeypatch)
        torch.compiler.cudagraph_mark_step_begin()
        draws |= {tuple(tokens.tolist()) for tokens in graph(logits)}
    assert len(draws) == 12
    assert not loaded, "a replay runs no Python"
