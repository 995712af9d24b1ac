"""Small random models of every family, patched, against themselves unpatched."""

import pytest
import torch
from adapter_support import assert_same_routing, by_id
from patch_support import (
    CLASSES,
    HIDDEN,
    ONE_OF_EACH_FORM,
    SMALL,
    TOKENS,
    assert_same_outputs,
    default_config,
    make_model,
    record_launches,  # noqa: F401
    routers_of,
    split,
    transformers,
)
from support import needs_gpu, randn

from aiter_lite.integrations.transformers import patch, unpatch

every_form = pytest.mark.parametrize("family", ONE_OF_EACH_FORM)
every_family = pytest.mark.parametrize(
    "family", [name if name in ONE_OF_EACH_FORM else pytest.param(name, marks=pytest.mark.slow) for name in CLASSES]
)


@every_family
@torch.no_grad()
def test_a_patched_model_gives_the_same_results(family, device, launches):
    model, tokens = make_model(family, device), TOKENS.to(device)

    def results():
        output = model(tokens, output_router_logits=True, use_cache=False)
        found = {name: output.get(name) for name in ("logits", "last_hidden_state", "router_logits", "aux_loss")}
        if model.can_generate():
            found["tokens"] = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3)
        return found

    expected, classes = results(), [type(module) for module in model.modules()]
    assert patch(model) == 2
    assert [type(module) for module in model.modules()] == classes
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
    assert len(launches) == (8 if model.can_generate() else 2)
    assert unpatch(model) == 2
    launches.clear()
    torch.testing.assert_close(results(), expected)
    assert not launches


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_router_keeps_its_outputs_and_their_dtypes_after_a_move(family, dtype, device, launches):
    router = routers_of(make_model(family))[0]
    assert patch(router) == 1
    router.to(device, dtype)
    hidden = randn(100, HIDDEN, dtype=dtype, device=device, seed=99)
    assert_same_outputs(router(hidden), type(router).forward(router, hidden))
    assert [launch.operator for launch in launches] == ["gate" if device.type == "cuda" else "route"]


@pytest.mark.slow
@every_form
@torch.no_grad()
def test_autocast(family, device, launches):
    router, hidden = routers_of(make_model(family, device))[0], randn(100, HIDDEN, device=device, seed=99)
    patch(router)
    with torch.autocast(device.type, torch.bfloat16):
        got, expected = router(hidden), type(router).forward(router, hidden)
    assert [x.dtype for x in got] == [x.dtype for x in expected]
    assert [(operator, x.dtype) for operator, x in launches] == [("route", torch.bfloat16)]
    assert torch.equal(split(got)[0], split(expected)[0])
    # Here DeepSeek-V3's own router rounds its scores to bfloat16 before it ranks them.
    (weights, ids), (own_weights, own_ids) = by_id(*split(got)[1:]), by_id(*split(expected)[1:])
    same = (ids == own_ids).all(-1)
    assert same.float().mean() > 0.9
    torch.testing.assert_close(weights[same], own_weights[same], rtol=2**-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"num_experts": 128, "num_experts_per_tok": 8}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": None, "topk_group": None}),
        ("deepseek_v3", {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}),
        ("deepseek_v3", {"norm_topk_prob": False}),
    ],
)
@torch.no_grad()
def test_other_options(family, options, device, launches):
    router, hidden = routers_of(make_model(family, device, **options))[0], randn(2, 50, HIDDEN, device=device, seed=99)
    assert patch(router) == 1
    assert_same_outputs(router(hidden_states=hidden), type(router).forward(router, hidden))
    assert len(launches) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", CLASSES)
def test_a_model_of_full_size_is_patched_before_it_has_weights(family):
    config = default_config(family)
    for name in ("n_routed_experts", "num_experts_per_tok"):
        if getattr(config, name, 0) is None:  # it has no default
            setattr(config, name, SMALL[name])
    router_class = getattr(getattr(getattr(transformers.models, family), f"modeling_{family}"), CLASSES[family])
    with torch.device("meta"):
        assert patch(router_class(config)) == 1


@pytest.mark.slow
@every_form
@torch.no_grad()
def test_a_compiled_router_is_one_graph_that_follows_the_patch(family, device):
    router, hidden = routers_of(make_model(family, device))[0], randn(100, HIDDEN, device=device, seed=99)
    torch.compiler.reset()
    ran = []

    def backend(graph, _):
        return lambda *inputs: ran.append("ops.aiter_lite" in graph.code) or graph(*inputs)

    compiled = torch.compile(router, fullgraph=True, backend=backend)
    expected = compiled(hidden)
    for switch in (patch, unpatch):
        switch(router)
        assert_same_outputs(compiled(hidden), expected)
    assert ran == [False, True, False]


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model(device):
    model, tokens = make_model("mixtral", device, "batched_mm"), TOKENS.to(device)
    expected = model(tokens).logits
    patch(model)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(tokens).logits, expected, rtol=1e-4, atol=1e-4)


@needs_gpu
@every_form
@pytest.mark.parametrize("tokens", [3, 100])
@torch.no_grad()
def test_a_cuda_graph_replays_a_router(family, tokens, launches):
    router, hidden = routers_of(make_model(family, "cuda"))[0], torch.zeros(tokens, HIDDEN, device="cuda")
    patch(router)
    router(hidden)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = router(hidden)
    hidden.copy_(randn(tokens, HIDDEN, seed=99))
    graph.replay()
    assert_same_routing(by_id(*split(outputs)[1:]), by_id(*split(type(router).forward(router, hidden))[1:]), 1e-4)
    assert [launch.operator for launch in launches] == ["gate"] * 2
