"""Tries a form against a router's own `forward`, since transformers changes its routers between releases.

The trial runs in plain torch on a small CPU copy, so it builds no kernel and needs neither the weights nor a GPU.
"""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from aiter_lite import Router
from aiter_lite.integrations._router_forms import Form, Operators, afmoe, in_two_steps, inkling2
from aiter_lite.ops.routing import portable
from aiter_lite.ops.routing.declaration import RouteKey

TOKENS, HIDDEN = 8, 16
_BY_HIDDEN = ("weight", "scale")  # tensors whose last dimension is the hidden size
_ALWAYS_FLOAT32 = (inkling2,)  # forms whose routers fail with any other weight
_BATCHED = (afmoe,)  # and those whose routers need a batch dimension


@torch.no_grad()
def try_form(form: Form, router: nn.Module) -> None:
    """Raises unless the form gives the router's values in float32, and its dtypes in bfloat16."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        for got, expected in _outputs(form, router, torch.float32):
            # Some routers leave their picks unranked.
            torch.testing.assert_close(got.sort().values, expected.sort().values, rtol=1e-4, atol=0)
        for got, expected in _outputs(form, router, torch.bfloat16):
            if got.dtype != expected.dtype:
                raise TypeError(f"it returns {expected.dtype} in place of {got.dtype}")


def _outputs(form: Form, router: nn.Module, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of the form's, with the router's."""
    generator = torch.Generator().manual_seed(0)
    small = _small_copy(router, torch.float32 if form in _ALWAYS_FLOAT32 else dtype, generator).eval()
    hidden = _random((1, TOKENS, HIDDEN) if form in _BATCHED else (TOKENS, HIDDEN), dtype, generator)
    more = {
        name: torch.arange(TOKENS) if name == "input_ids" else _random((small.num_experts,), dtype, generator)
        for name in list(inspect.signature(form).parameters)[3:]
    }
    if list(inspect.signature(type(small).forward).parameters)[2:] != list(more):
        raise TypeError("it takes other arguments")
    ops = Operators(functools.partial(in_two_steps, _route), _route)
    return zip(form(ops, small, hidden, **more), type(small).forward(small, hidden, **more), strict=True)


def _random(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=dtype) / 2


def _small_copy(module: Any, dtype: torch.dtype, generator: torch.Generator) -> Any:
    """A module with the same options, narrow random weights and no hooks."""

    def shrunk(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():  # a hash table
            return _random((TOKENS, module.num_experts), torch.float32, generator).topk(tensor.shape[1]).indices
        return _random((*tensor.shape[:-1], HIDDEN) if name in _BY_HIDDEN else tensor.shape, dtype, generator)

    small = copy.copy(module)
    for name in ("forward", "_hf_hook"):
        vars(small).pop(name, None)
    small._forward_hooks, small._forward_pre_hooks = OrderedDict(), OrderedDict()
    small.hidden_dim = small.in_features = HIDDEN
    small._parameters, small._buffers = (
        {name: None if tensor is None else shrunk(name, tensor) for name, tensor in tensors.items()}
        for tensors in (module._parameters, module._buffers)
    )
    small._modules = {name: _small_copy(child, dtype, generator) for name, child in module.named_children()}
    return small


def _route(logits: Tensor, k: int, token_ids: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
    """`route` in its portable form. It refuses the same options."""
    router = Router(logits.shape[-1], k, **options)
    if router.hash_table is not None:  # no other expert can win
        picks = router.hash_table[token_ids]
        logits = torch.full_like(logits, -torch.inf).scatter_(-1, picks, logits.gather(-1, picks))
    bias, groups = router.bias, (router.num_groups, router.topk_groups)
    key = RouteKey(
        logits.dtype, router.num_experts, k, router.score, router.renormalize, getattr(bias, "dtype", None), 0, *groups
    )
    return portable.results(key, logits, bias, router.scale)
