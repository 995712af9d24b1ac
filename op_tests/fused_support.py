"""What the tests of `gate` and `route_and_align` share."""

from unittest.mock import Mock, patch

import torch
from support import randint, randn

from aiter_lite.core import dispatch
from aiter_lite.jit.cache import entry_name
from aiter_lite.ops.fused.declaration import GATE, ROUTE_AND_ALIGN


def options_of(name, experts, k, tokens, device):
    """Each kind of router, and so each way of picking. Only `shared` widens the logits."""
    rows = torch.arange(tokens, device=device)
    return {
        "plain": {"renormalize": True},
        "softmax": {"scale": 2.0},
        "grouped": {
            "score": "sigmoid",
            "bias": randn(2 * experts, device=device)[::2].mul_(0.1),
            "renormalize": True,
            "num_groups": 8,
            "topk_groups": 4,
        },
        "shared": {
            "num_shared_experts": 1,
            "softcap": 4.0,
            "is_padding": rows % 5 == 1,
            "num_valid": torch.tensor([max(tokens - 1, 1)], device=device),
        },
        "hashed": {  # with repeats in a row, and some out of range
            "score": "sqrtsoftplus",
            "hash_table": randint(-1, min(experts, 5), 20, k, device=device).int(),
            "token_ids": randint(-1, 21, tokens, device=device),
        },
    }[name]


def thresholds(call, device):
    """The row counts at which the call changes kernel there. Above the last it takes two steps."""
    key = next(key for key in keys_loaded_by(call) if key.steps())
    return [row.most_rows for row in key.variants(dispatch.target_for(device))]


def keys_loaded_by(call):
    """With nothing loaded before it."""
    known = dispatch.loaded
    with patch.object(dispatch, "loaded", {}), patch.object(dispatch, "load", wraps=dispatch.load) as load:
        call()
        known.update(dispatch.loaded)
    return {each.args[0]: dispatch.target_for(each.args[1]) for each in load.call_args_list}


def modules_loaded_by(call):
    return {entry_name(key.spec(target)) for key, target in keys_loaded_by(call).items() if key.variants(target)}


def takes_one_launch(call):
    routers = []

    def watched(compose):
        def composed(key, max_rows, one_launch, route, *align):
            routers.append(Mock(wraps=route))
            return compose(key, max_rows, one_launch, routers[-1], *align)

        return composed

    with (
        patch.object(dispatch, "loaded", {}),
        patch.object(GATE, "compose", watched(GATE.compose)),
        patch.object(ROUTE_AND_ALIGN, "compose", watched(ROUTE_AND_ALIGN.compose)),
    ):
        call()
    return bool(routers) and not any(route.called for route in routers)
