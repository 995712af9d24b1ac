"""Under any tracer but torch.compile and torch.export, a call is recorded or refused, and never missed."""

import functools

import pytest
import torch
from support import randn, refuses
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from aiter_lite import moe_sum, route, route_and_align, sample, topk
from tracing.test_compile import EXPERTS, assert_identical, layer, routing
from tracing.test_compile_operators import (
    CASES,
    ONE_FOR_EACH_OP,
    each_operator,
    each_operator_most_slow,
    inputs_of,
    rolled,
)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += [op.__name__] * (op.namespace == "aiter_lite")
        return op(*args, **(kwargs or {}))


def assert_acts_as_eager(graph, case, make_inputs):
    inputs, eager_inputs = make_inputs(), make_inputs()
    torch.manual_seed(0)
    results = graph(*inputs)
    torch.manual_seed(0)
    assert_identical((results, inputs), (case(*eager_inputs), eager_inputs))


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_computes_the_results_of_other_inputs(device, mode, pre_dispatch):
    rising = torch.arange(8.0, device=device)
    graph = make_fx(lambda x: topk(x, 2)[1], tracing_mode=mode, pre_dispatch=pre_dispatch)(rising)
    assert graph(rising.flip(0)).tolist() == [0, 1]


@each_operator_most_slow
def test_make_fx_records_every_operator(device, operator):
    case = CASES[operator]
    graph = make_fx(case)(*[rolled(tensor, 1) for tensor in inputs_of(case, 7, device)])
    assert_acts_as_eager(graph, case, lambda: inputs_of(case, 7, device))


@pytest.mark.parametrize("shape", [(200000, 64), (2, 3)], ids=str)
def test_a_graph_of_fixed_sizes_refuses_rows_that_its_results_cannot_hold(place, shape):
    graph = make_fx(lambda x: topk(x, 8))(randn(2, 64, device=place))
    too_few = "out[0] must have shape [200000, 8], a row for each row of x"
    with refuses(ValueError, "k must be from 1 to 3" if shape[1] == 3 else too_few):
        graph(torch.zeros(shape, device=place))


def test_a_graph_picks_its_module_by_the_tensors_that_it_is_given(place):
    def step(logits):
        return *route(logits, 2), *sample(logits, temperature=0.0)

    graph = make_fx(step)(randn(3, 4, device=place))
    wider = torch.arange(8.0, device=place).expand(3, -1).bfloat16()
    assert graph(wider)[1].tolist() == [[7, 6]] * 3
    assert_identical(graph(wider), step(wider))
    with refuses(ValueError, "logits must have at least one dimension"):
        graph(wider[0, 0])


def test_a_graph_that_aligns_refuses_other_experts(place):
    graph = make_fx(lambda x: route_and_align(x, 2, 4))(randn(3, 4, device=place))
    with refuses(ValueError, "logits must have shape [..., 4], got [3, 8]"):
        graph(randn(3, 8, device=place))


def test_a_symbolic_graph_takes_any_rows(device):
    graph = make_fx(layer, tracing_mode="symbolic")(randn(7, EXPERTS, device=device))
    assert_acts_as_eager(graph, layer, lambda: [randn(33, EXPERTS, device=device, seed=1)])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore::torch.jit.TracerWarning")
@each_operator
def test_jit_trace_and_vmap_are_refused_by_name(device, operator):
    case = CASES[operator]
    inputs = inputs_of(case, 7, device)
    if operator in ONE_FOR_EACH_OP:
        case(*inputs)  # so that the module is loaded
    with refuses(RuntimeError, "torch.jit.trace cannot record aiter_lite's operators"):
        torch.jit.trace(case, tuple(inputs))
    with refuses(RuntimeError, "torch.vmap and the other transforms of torch.func cannot take"):
        torch.vmap(case, randomness="same")(*[tensor.expand(2, *tensor.shape) for tensor in inputs])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize])
def test_the_other_transforms_are_refused(device, transform):
    with refuses(RuntimeError, "transforms of torch.func"):
        transform(lambda logits: routing(logits[1:])[0].sum())(randn(7, EXPERTS, device=device))


@pytest.mark.parametrize("inference", [False, True])
def test_any_dispatch_mode_sees_the_call(device, inference):
    logits = randn(7, EXPERTS, device=device)
    with torch.inference_mode(inference), Watcher() as outer, Watcher() as inner:
        results = routing(logits)
    assert len(inner.seen) == len(outer.seen) == 1
    assert_identical(results, routing(logits))


def test_a_mode_that_is_set_aside_sees_nothing(device):
    logits = randn(7, EXPERTS, device=device)
    with Watcher() as watcher, no_dispatch(), device:
        results = routing(logits)
    assert watcher.seen == []
    assert_identical(results, routing(logits))


def test_selective_checkpointing_runs_the_call_again(device):
    def loss_of(logits):
        return (routing(logits)[0] * logits[:, :2]).sum()

    def saves_all_but_atens(context, op, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if op.namespace == "aten" else CheckpointPolicy.MUST_SAVE

    logits = randn(7, EXPERTS, device=device).requires_grad_()
    contexts = functools.partial(create_selective_checkpoint_contexts, saves_all_but_atens)
    checkpoint(loss_of, logits, use_reentrant=False, context_fn=contexts).backward()
    assert torch.equal(logits.grad[:, :2], routing(logits)[0])


def test_fake_tensors_give_fake_results(device):
    with FakeTensorMode():
        weights, ids, *_ = layer(torch.empty(8, EXPERTS, device=device)[1:])
    assert (type(weights), type(ids), ids.shape) == (FakeTensor, FakeTensor, (7, 2))


class Wrapper(torch.Tensor):
    """Has no memory, as the tensors of many tracers do not, and is no FakeTensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, like):
        layout = (like.shape, like.stride(), like.storage_offset())
        return cls._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("computed on")


@pytest.mark.parametrize("hollow", [Wrapper, FakeTensorMode().from_tensor], ids=["wrapper", "fake"])
def test_a_slice_of_a_tensor_with_no_memory_is_refused(device, hollow):
    logits, weights = randn(8, EXPERTS, device=device)[1:], torch.zeros(8, 2, device=device)[1:]
    ids = routing(logits)[1]
    calls = {
        "logits": lambda: routing(hollow(logits), out=(weights, ids)),
        "out[0]": lambda: routing(logits, out=(hollow(weights), ids)),
        "bias": lambda: route(logits, 2, bias=hollow(logits[0])),
        "temperature": lambda: sample(logits, temperature=hollow(logits[:, 0])),
        "output": lambda: moe_sum(logits[:, None], hollow(logits)),
    }
    for name, call in calls.items():
        with refuses(ValueError, f"{name} must have memory, got a"):
            call()
