"""`patch` counts a router only if the model runs its patched forward."""

import functools
from types import MethodType

import pytest
import torch
from patch_support import TOKENS, make_model, record_launches, routers_of  # noqa: F401

from aiter_lite.integrations.transformers import patch, unpatch

pytestmark = pytest.mark.filterwarnings("error:.*is not patched")


@pytest.fixture
def model(device):
    return make_model("mixtral", device)


@pytest.fixture
def block(model):
    return model.model.layers[0].mlp


@pytest.fixture
def routers_run(model, launches):
    @torch.no_grad()
    def count():
        launches.clear()
        model(TOKENS.to(model.device))
        return len(launches)

    return count


def add_hook(module):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(module, hooks.ModelHook())


def projects_itself(self, hidden):
    return hidden * torch.nn.functional.linear(hidden, self.gate.weight).amax(-1, keepdim=True)


def hands_it_on(self, hidden):
    return projects_itself(self, hidden)


def calls_it_in_training(self, hidden):
    return hidden * (self.gate(hidden)[0] if self.training else hidden @ self.gate.weight.T).amax()


def calls_it(self, hidden):
    return hidden * self.gate(hidden)[1].amax()


def on_the_instance(block, forward):
    block.forward = MethodType(forward, block)


def by_another_class(block, forward):
    block.__class__ = type("Fused", (torch.nn.Module,), {"forward": forward})


def under_a_hook(block, forward):
    on_the_instance(block, forward)
    add_hook(block)


def over_a_hook(block, forward):
    add_hook(block)
    on_the_instance(block, forward)


every_replacement = pytest.mark.parametrize("replace", [on_the_instance, by_another_class, under_a_hook, over_a_hook])


@every_replacement
@pytest.mark.parametrize("forward", [projects_itself, hands_it_on, calls_it_in_training])
def test_a_router_that_its_block_bypasses_is_not_counted(model, block, routers_run, replace, forward):
    replace(block, forward)
    with pytest.warns(UserWarning, match=r"runs uses gate\.weight itself, or shows no call of gate\(\)"):
        assert patch(model) == routers_run() == unpatch(model) == 1


@every_replacement
def test_another_forward_that_calls_the_router_is_served(model, block, routers_run, replace):
    replace(block, calls_it)
    assert patch(model) == routers_run() == 2


def test_a_block_may_read_the_weights_dtype_or_leave_the_call_to_its_base(model, block, routers_run):
    class Derived(type(block)):
        def forward(self, hidden):
            return super().forward(hidden.to(self.gate.weight.dtype))

    block.__class__ = Derived
    assert patch(model) == routers_run() == 2


WRAPPERS = {
    "closure": lambda inner: lambda hidden: inner(hidden),
    "default": lambda inner: lambda hidden, inner=inner: inner(hidden),
    "partial": lambda inner: functools.partial(lambda forward, hidden: forward(hidden), inner),
    "decorator": torch.no_grad(),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_block_is_served(model, block, routers_run, wrap):
    block.forward = wrap(block.forward)
    assert patch(model) == routers_run() == 2


def test_a_block_that_is_replaced_later_leaves_the_count(model, block, routers_run):
    assert patch(model) == 2
    on_the_instance(block, projects_itself)
    with pytest.warns(UserWarning, match="shows no call"):
        assert patch(model) == routers_run() == 1


def test_routers_in_a_list(model):
    assert patch(torch.nn.ModuleList(routers_of(model))) == 2


@pytest.mark.parametrize("before", [patch, add_hook])
def test_a_hub_kernel_in_the_routers_place_is_not_counted(model, block, routers_run, before):
    before(block.gate)
    on_the_instance(block.gate, lambda self, hidden: type(self).forward(self, hidden))
    with pytest.warns(UserWarning, match="something else has replaced its forward"):
        assert patch(model) == routers_run() == 1


@pytest.mark.parametrize("before", [patch, add_hook])
def test_a_router_whose_forward_was_reset_is_served(model, block, routers_run, before):
    before(block.gate)
    del block.gate.forward  # as kernelize does where it has no kernel
    assert patch(model) == routers_run() == 2


def test_gpt_oss_in_mxfp4():
    from transformers.integrations import mxfp4

    model = make_model("gpt_oss")
    for layer in model.model.layers:
        if hasattr(mxfp4, "Mxfp4GptOssMLP"):
            layer.mlp = mxfp4.Mxfp4GptOssMLP(layer.mlp.router, layer.mlp.experts)
        else:  # older releases keep the class
            on_the_instance(layer.mlp, mxfp4.mlp_forward)
    with pytest.warns(UserWarning, match="GptOssTopKRouter is not patched: .* uses router.weight itself"):
        assert patch(model) == 0
