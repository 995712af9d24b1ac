"""Tries a form against a router's own `forward`, since transformers changes its routers between releases.

The trial runs in plain torch on a small CPU copy, so it builds no kernel and needs neither the weights nor a GPU.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from aiter_lite import Router
from aiter_lite.integrations._router_forms import Form, in_two_steps

TOKENS, HIDDEN = 8, 16


@torch.no_grad()
def try_form(form: Form, router: torch.nn.Module) -> None:
    """Raises unless the form gives the router's values in float32, and its dtypes in bfloat16."""
    gate = functools.partial(in_two_steps, _route)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        small, hidden = _small_copy(router, torch.float32)
        for got, expected in zip(form(gate, small, hidden), type(small).forward(small, hidden), strict=True):
            # Some routers leave their picks unranked.
            torch.testing.assert_close(got.sort().values, expected.sort().values, rtol=1e-4, atol=0)
        small, hidden = _small_copy(router, torch.bfloat16)
        for got, expected in zip(form(gate, small, hidden), type(small).forward(small, hidden), strict=True):
            if got.dtype != expected.dtype:
                raise TypeError(f"it returns {expected.dtype} in place of {got.dtype}")


def _small_copy(router: torch.nn.Module, dtype: torch.dtype) -> tuple[Any, Tensor]:
    """A router with the same options and narrow random weights, and an input for it."""
    generator = torch.Generator().manual_seed(0)

    def random(rows: int, ndim: int) -> Tensor:
        return torch.randn((rows, HIDDEN)[:ndim], generator=generator, dtype=dtype) / 2

    small: Any = copy.copy(router)
    small.hidden_dim = HIDDEN
    small._parameters, small._buffers = (
        {name: None if tensor is None else random(len(tensor), tensor.ndim) for name, tensor in tensors.items()}
        for tensors in (router._parameters, router._buffers)
    )
    return small.eval(), random(TOKENS, 2)


def _route(logits: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
    """`route` for ordinary logits. It refuses the same options."""
    router = Router(logits.shape[-1], k, **options)
    scores = logits.float().softmax(-1) if router.score == "softmax" else logits.float().sigmoid()
    keys = (scores if router.bias is None else scores + router.bias).unflatten(-1, (router.num_groups, -1))
    group_keys = keys.topk(1 if router.bias is None else 2).values.sum(-1, keepdim=True)
    kept = group_keys >= group_keys.topk(router.topk_groups, dim=1).values[:, -1:]
    ids = keys.where(kept, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(-1, ids)
    if router.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    return weights * router.scale, ids
