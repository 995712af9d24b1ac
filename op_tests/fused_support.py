"""What the tests of `gate` and `route_and_align` share."""

import contextlib
from unittest.mock import patch

import torch
from support import randint, randn

from aiter_lite.jit.cache import entry_name
from aiter_lite.ops import loading, module_align, module_fused, module_topk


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
    with patch.object(loading, "most_fused_rows", wraps=loading.most_fused_rows) as asked:
        known = module_fused._loaded
        with patch.object(module_fused, "_loaded", {}):
            call()
            known.update(module_fused._loaded)
    shape = asked.call_args.args[0]
    return [row.most_rows for row in shape.variants(loading.target_of(device))]


def modules_loaded_by(call):
    """With nothing loaded before it."""
    with contextlib.ExitStack() as stack:
        for module in (module_align, module_fused, module_topk):
            stack.enter_context(patch.object(module, "_loaded", {}))
        load = stack.enter_context(patch.object(loading, "load", wraps=loading.load))
        call()
    return {entry_name(each.args[0].spec(loading.target_of(each.args[1]))) for each in load.call_args_list}


def takes_one_launch(call):
    with patch.object(module_fused.Routed, "run", autospec=True, side_effect=module_fused.Routed.run) as second_step:
        call()
    return not second_step.called
