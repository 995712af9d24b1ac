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
from aiter_lite.ops.routing import portable
from aiter_lite.ops.routing.declaration import RouteKey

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
    """`route` in its portable form. It refuses the same options."""
    router = Router(logits.shape[-1], k, **options)
    bias, groups = router.bias, (router.num_groups, router.topk_groups)
    key = RouteKey(
        logits.dtype, router.num_experts, k, router.score, router.renormalize, getattr(bias, "dtype", None), 0, *groups
    )
    return portable.results(key, logits, bias, router.scale)
