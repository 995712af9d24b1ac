"""A patched model under training, copying and other libraries' hooks, and routers that must be left alone."""

import copy
import functools
import pickle

import pytest
import torch
from patch_support import (
    HIDDEN,
    TOKENS,
    assert_same_outputs,
    make_model,
    record_launches,  # noqa: F401
    routers_of,
    transformers,
)
from support import needs_gpu, randn, refuses
from torch.autograd import forward_ad

from aiter_lite import jit
from aiter_lite.core import dispatch
from aiter_lite.integrations.transformers import patch, unpatch

STATES = randn(50, HIDDEN, seed=99)


@pytest.fixture
def model():
    return make_model("mixtral")


@pytest.fixture
def router(model):
    return routers_of(model)[0]


def unpatched(router, hidden=STATES):
    return type(router).forward(router, hidden)


def test_patching_twice_is_undone_at_once(model, router):
    before, keys = dict(vars(router)), list(model.state_dict())
    assert [unpatch(model), patch(model), patch(model)] == [0, 2, 2]
    assert list(model.state_dict()) == keys
    assert [unpatch(model), unpatch(model)] == [2, 0]
    assert vars(router) == before


def test_a_model_without_routers():
    assert patch(torch.nn.Linear(2, 2)) == unpatch(torch.nn.Linear(2, 2)) == 0


@pytest.mark.parametrize("function", [patch, unpatch])
def test_only_modules_are_accepted(function):
    with refuses(TypeError, "model must be a torch.nn.Module, got str"):
        function("mixtral")


def test_patching_builds_nothing_and_draws_no_random_number(model, monkeypatch):
    monkeypatch.setattr(dispatch, "loaded", {})
    monkeypatch.delattr(jit, "load")
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert patch(model) == 2
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_other_models_are_untouched(model, launches):
    patch(model)
    make_model("mixtral")(TOKENS)
    assert not launches


@pytest.mark.parametrize("mode", ["train", "eval", "checkpointed"])
def test_gradients_are_transformers_own(model, mode, launches):
    model.train(mode != "eval")
    if mode == "checkpointed":  # its first pass runs without gradients
        model.gradient_checkpointing_enable({"use_reentrant": True})

    def gradients():
        model(TOKENS, labels=TOKENS).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    model.zero_grad()
    patch(model)
    torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    assert all(router.weight.grad.any() for router in routers_of(model))
    assert not launches


@torch.no_grad()
def test_forward_mode_gradients_survive(router):
    patch(router)
    with forward_ad.dual_level():
        hidden = forward_ad.make_dual(STATES, STATES.flip(0))
        got, expected = (forward_ad.unpack_dual(out[1]).tangent for out in (router(hidden), unpatched(router, hidden)))
    assert torch.equal(got, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@torch.no_grad()
def test_a_torchscript_trace_records_transformers_code(router):
    patch(router)
    traced = torch.jit.trace(router, STATES.flip(0))
    assert_same_outputs(traced(STATES), unpatched(router))


@pytest.mark.parametrize("place", [torch.float64, "meta"], ids=str)
@torch.no_grad()
def test_other_dtypes_and_devices_run_transformers_code(router, place, launches):
    patch(router)
    router.to(place)
    torch.testing.assert_close(router(STATES.to(place)), unpatched(router, STATES.to(place)), rtol=0, atol=0)
    assert not launches


@torch.inference_mode()
def test_no_tokens(router, launches):
    patch(router)
    assert [x.shape for x in router(STATES[:0])] == [(0, 8), (0, 2), (0, 2)]
    assert len(launches) == 1


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_loaded_weights_and_biases_are_seen(assign, launches):
    router = routers_of(make_model("deepseek_v3"))[0]
    patch(router)
    before = router(STATES)
    router.load_state_dict({name: -value for name, value in router.state_dict().items()}, assign=assign)
    assert_same_outputs(router(STATES), unpatched(router))
    assert not torch.equal(router(STATES)[2], before[2])
    assert len(launches) == 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
@torch.no_grad()
def test_a_copy_is_patched_and_independent(model, router, clone, launches):
    patch(model)
    twin = clone(model)
    own = routers_of(twin)[0]
    router.weight.zero_()
    unpatch(model)
    assert_same_outputs(own(STATES), unpatched(own))
    assert len(launches) == 1
    assert unpatch(twin) == 2
    assert "forward" not in vars(own)


@pytest.mark.parametrize("clone", [copy.copy, lambda x: x._replicate_for_data_parallel()], ids=["copy", "replica"])
@torch.no_grad()
def test_a_shallow_copy_uses_its_own_weight_and_options(router, clone, device, launches):
    patch(router.to(device))
    twin, hidden = clone(clone(router)), STATES.to(device)
    vars(twin).update(_parameters={}, weight=-router.weight, top_k=3)  # a replica's weight is a plain attribute
    assert_same_outputs(twin(hidden), unpatched(twin, hidden))
    assert unpatch(twin) == 1
    assert_same_outputs(router(hidden), unpatched(router, hidden))
    assert len(launches) == 2


@needs_gpu
@torch.no_grad()
def test_data_parallel(router, launches):
    patch(router.cuda())
    hidden, last = STATES.cuda(), torch.cuda.device_count() - 1
    assert_same_outputs(torch.nn.DataParallel(router, [0, last])(hidden), unpatched(router, hidden))
    assert len(launches) == 2


@torch.no_grad()
def test_a_functional_call_uses_the_weight_that_it_is_given(router, launches):
    patch(router)
    got = torch.func.functional_call(router, {"weight": -router.weight}, STATES)
    assert_same_outputs(got, unpatched(router, -STATES))
    assert len(launches) == 1


@torch.no_grad()
def test_a_saved_model_loads_unpatched(model, tmp_path, launches):
    expected = model(TOKENS).logits
    patch(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    torch.testing.assert_close(loaded(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)
    assert not launches


@pytest.mark.parametrize("hooks_come", ["first", "last"])
@pytest.mark.parametrize("hooks_go", ["first", "last"])
@torch.no_grad()
def test_accelerates_offloading(model, router, hooks_come, hooks_go, launches):
    accelerate = pytest.importorskip("accelerate")
    expected = model(TOKENS).logits

    def count_launches():
        launches.clear()
        torch.testing.assert_close(model(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)
        return len(launches)

    steps = [functools.partial(accelerate.cpu_offload, execution_device="cpu"), patch]
    for step in steps if hooks_come == "first" else reversed(steps):
        step(model)
    assert router.weight.is_meta
    assert count_launches() == 2
    if hooks_go == "first":
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        assert count_launches() == 2
    assert unpatch(model) == 2
    assert count_launches() == 0
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert count_launches() == 0
    assert patch(model) == count_launches() == 2


def wrap(router):
    """As expert parallelism does."""
    inner = router.forward
    router.forward = lambda hidden: inner(hidden)
    return router.forward


def test_a_replaced_forward_is_left_alone(model, router):
    wrapper = wrap(router)
    with pytest.warns(UserWarning, match="MixtralTopKRouter is not patched: something else has replaced its forward"):
        assert patch(model) == 1
    assert router.forward is wrapper


@torch.no_grad()
def test_unpatch_reaches_under_a_later_wrapper(router, launches):
    patch(router)
    wrapper = wrap(router)
    assert patch(router) == 1
    router(STATES)
    assert unpatch(router) == 1
    assert_same_outputs(router(STATES), unpatched(router))
    assert router.forward is wrapper
    assert len(launches) == 1


def test_subclasses_and_namesakes_are_not_known(model, router):
    known = type(router)
    for base in (known, torch.nn.Module):
        router.__class__ = type(known.__name__, (base,), {"__module__": "transformers_modules.modeling_mixtral"})
        assert patch(router) == 0
        assert "forward" not in vars(router)


CHANGES = {
    "scaled": lambda logits, weights, ids: (logits, weights * 1.01, ids),
    "other experts": lambda logits, weights, ids: (logits, weights, 7 - ids),
    "other order": lambda logits, weights, ids: (ids, weights, logits),
    "other dtype": lambda logits, weights, ids: (logits, weights.type_as(logits), ids),
    "more outputs": lambda *outputs: (*outputs, None),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_class_whose_maths_has_changed_is_left_alone(router, change, monkeypatch):
    forward = type(router).forward
    monkeypatch.setattr(type(router), "forward", lambda self, hidden: change(*forward(self, hidden)))
    with pytest.warns(UserWarning, match="MixtralTopKRouter is not patched: route does not reproduce it"):
        assert patch(router) == 0
    assert "forward" not in vars(router)


def test_options_that_route_refuses_are_named():
    model = make_model("deepseek_v3", num_experts_per_tok=5)
    with pytest.warns(UserWarning, match="k must be at most 4, the number of experts in the best 2"):
        assert patch(model) == 0


@pytest.mark.filterwarnings("error")
def test_a_warning_that_is_raised_leaves_nothing_patched(model):
    wrap(routers_of(model)[1])
    with pytest.raises(UserWarning):
        patch(model)
    assert unpatch(model) == 0
