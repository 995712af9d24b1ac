"""What `gate` and `route_and_align` refuse, in their own modules and in two steps alike, before anything is written."""

import itertools

import pytest
import torch
from support import is_untouched, poisoned, randn, refuses

from aiter_lite import gate, route_and_align

pytestmark = [pytest.mark.contract, pytest.mark.parametrize("tokens", [2, 300])]
BF16, INT32 = torch.bfloat16, torch.int32

ROUTING_FAULTS = [
    (lambda _: {"k": 9}, ValueError, "k must be from 1 to 8"),
    (lambda _: {"score": "tanh"}, ValueError, "score must be 'softmax'"),
    (lambda _: {"renormalize": 2}, TypeError, "renormalize must be True or False"),
    (lambda _: {"scale": float("nan")}, ValueError, "scale must be finite"),
    (lambda _: {"num_groups": 3}, ValueError, "num_groups must divide the 8 experts"),
    (lambda _: {"num_shared_experts": 8}, ValueError, "num_shared_experts must be from 0 to 7"),
    (lambda _: {"bias": [0.0] * 8}, TypeError, "bias must be a torch.Tensor"),
    (lambda _: {"index_dtype": torch.int64}, TypeError, "out[1] must have dtype torch.int64"),
    (lambda on: {"token_ids": torch.zeros(2, device=on)}, ValueError, "hash_table must be passed with token_ids"),
    (lambda on: {"is_padding": torch.zeros(3, device=on).bool()}, ValueError, "is_padding must have shape"),
    (lambda _: {"is_padding": torch.zeros(2, device="meta").bool()}, ValueError, "is_padding must be on the device"),
]
GATE_FAULTS = [
    (lambda _: {"hidden": None}, TypeError, "hidden must be a torch.Tensor"),
    (lambda on: {"hidden": torch.tensor(1.0, device=on)}, ValueError, "hidden must have at least one dimension"),
    (lambda on: {"weight": randn(8, 16, device=on).long()}, TypeError, "weight must have dtype torch.float32"),
    (lambda on: {"weight": randn(16, 8, device=on)}, ValueError, "weight must have shape [E, 16]"),
    (lambda on: {"weight": randn(0, 16, device=on)}, ValueError, "weight must have a row for each of 1 to 65536"),
    (lambda _: {"weight": torch.empty(8, 16, dtype=BF16, device="meta")}, ValueError, "weight must be on the device"),
    (lambda on: {"linear_bias": randn(7, device=on)}, ValueError, "linear_bias must have shape [8]"),
    (lambda _: {"linear_bias": torch.empty(8, device="meta")}, ValueError, "linear_bias must be on the device"),
    (lambda _: {"logits_dtype": torch.float64}, ValueError, "logits_dtype must be torch.float32"),
    (lambda _: {"return_logits": "yes"}, TypeError, "return_logits must be True or False"),
]
MAP_ALONE = (lambda on: {"expert_map": torch.arange(8, device=on)}, ValueError, "block_size must be passed with")
ALIGN_FAULTS = [
    (lambda _: {"block_size": 0}, ValueError, "block_size must be from 1"),
    (lambda _: {"block_size": 2**30}, ValueError, "must fit 2147483647 places"),
    (lambda _: {"block_size": 8}, ValueError, "out[2] must have from"),
    (lambda _: {"expert_map": range(8)}, TypeError, "expert_map must be a torch.Tensor"),
    (lambda on: {"expert_map": torch.arange(7, device=on)}, ValueError, "expert_map must have shape [8]"),
    (lambda on: {"expert_map": randn(8, device=on)}, TypeError, "expert_map must have dtype torch.int32"),
    (lambda _: {"expert_map": torch.arange(8, device="meta")}, ValueError, "expert_map must be on the device of"),
]


def outputs(tokens, device):
    blocks = (2 * tokens + 8 * 3 + 3) // 4
    routed = [poisoned(tokens, 2, dtype=dtype, device=device) for dtype in (torch.float32, INT32)]
    return routed + [poisoned(length, dtype=INT32, device=device) for length in (4 * blocks, blocks, 1)]


def gate_call(tokens, device):
    hidden, weight = (randn(rows, 16, dtype=BF16, device=device) for rows in (tokens, 8))
    return {"hidden": hidden, "weight": weight, "k": 2, "renormalize": True, "out": outputs(tokens, device)[:2]}


def gate_and_align_call(tokens, device):
    return gate_call(tokens, device) | {"block_size": 4, "out": outputs(tokens, device)}


def align_call(tokens, device):
    logits = randn(tokens, 8, dtype=BF16, device=device)
    return {"logits": logits, "k": 2, "block_size": 4, "renormalize": True, "out": outputs(tokens, device)}


@pytest.mark.parametrize(
    ("operator", "make_call", "faults"),
    [
        (gate, gate_call, [*ROUTING_FAULTS, *GATE_FAULTS, MAP_ALONE]),
        (route_and_align, align_call, ROUTING_FAULTS + ALIGN_FAULTS),
        (gate, gate_and_align_call, ROUTING_FAULTS + GATE_FAULTS + ALIGN_FAULTS),
    ],
    ids=["gate", "route_and_align", "gate_and_align"],
)
def test_a_bad_argument(device, tokens, operator, make_call, faults):
    call = make_call(tokens, device)
    for fault, exception, message in faults:
        with refuses(exception, message):
            operator(**call | fault(device))
        assert all(map(is_untouched, call["out"]))
        if "out[" not in message:
            with refuses(exception, message):
                operator(**call | fault(device) | {"out": None})
    operator(**call)
    assert not any(map(is_untouched, call["out"]))


def test_a_bad_output(device, tokens):
    call = align_call(tokens, device)
    out = call["out"]
    for place, wrong, exception, message in [
        (0, out[0].double(), TypeError, "out[0] must have dtype torch.float32"),
        (1, out[1][1:], ValueError, f"out[1] must have shape [{tokens}, 2]"),
        (2, out[2].long(), TypeError, "out[2] must have dtype torch.int32"),
        (3, None, TypeError, "out[3] must be a torch.Tensor"),
        (3, out[2][: len(out[3])], ValueError, "out[2] must have memory of its own, got that of out[3]"),
        (4, out[1][0, :1], ValueError, "out[4] must have memory of its own, got that of out[1]"),
        (4, out[0][1, :1].view(INT32), ValueError, "out[4] must have memory of its own, got that of out[0]"),
    ]:
        given = [*out[:place], wrong, *out[place + 1 :]]
        with refuses(exception, message):
            route_and_align(**call | {"out": given})
        if place < 2:
            with refuses(exception, message):
                gate(**gate_call(tokens, device) | {"out": given[:2]})
        assert all(map(is_untouched, out))
    with refuses(TypeError, "out must be a (weights, ids, sorted_token_ids, expert_ids, num_tokens_post_pad) tuple"):
        route_and_align(**call | {"out": out[:2]})


# Through DLPack, as from CuPy, a view has a storage of its own.
kinds_of_views = pytest.mark.parametrize("borrow", [torch.Tensor.detach, torch.from_dlpack], ids=["view", "dlpack"])


@kinds_of_views
def test_an_output_in_the_memory_of_an_input(device, tokens, borrow):
    """Each of two steps knows only its own inputs."""
    memory = torch.zeros(16 * 300, dtype=INT32, device=device)

    def within(tensor):
        return memory.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)

    gating = gate_call(tokens, device) | {"linear_bias": randn(8, device=device)}
    aligning = align_call(tokens, device) | {"expert_map": torch.arange(8, device=device)}
    aligning["is_padding"] = torch.zeros(tokens, dtype=torch.bool, device=device)
    for operator, call, names in [
        (gate, gating, ["hidden", "weight", "linear_bias"]),
        (gate, gating | {"block_size": 4, "out": outputs(tokens, device)}, ["hidden", "weight", "linear_bias"]),
        (route_and_align, aligning, ["logits", "expert_map", "is_padding"]),
    ]:
        for name, (place, output) in itertools.product(names, enumerate(call["out"])):
            out = [*call["out"][:place], borrow(within(output)), *call["out"][place + 1 :]]
            with refuses(ValueError, f"out[{place}] must have memory of its own, got that of {name}"):
                operator(**call | {name: within(call[name]), "out": out})
            assert all(map(is_untouched, call["out"]))
            assert not memory.any()


@kinds_of_views
def test_a_workspace_may_hold_inputs_and_outputs_side_by_side(device, tokens, borrow):
    call = align_call(tokens, device)
    tensors = [call["logits"], *call["out"]]
    parts = torch.cat([tensor.flatten().view(INT32) for tensor in tensors]).split([t.nbytes // 4 for t in tensors])
    logits, *out = (borrow(part.view(t.dtype).view(t.shape)) for part, t in zip(parts, tensors, strict=True))
    assert all(map(torch.equal, route_and_align(**call | {"logits": logits, "out": out}), route_and_align(**call)))
