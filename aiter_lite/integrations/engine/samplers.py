"""What both engines' samplers need."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import aiter_lite
from aiter_lite.integrations.engine import hooks, report

NO_PENALTIES = aiter_lite.Penalties()


def draw(logits: Tensor, **options: Any) -> Tensor:
    """The tokens alone."""
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    return aiter_lite.sample(logits, **options, out=(tokens, None))[0]


def verify(logits: Tensor, drafts: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Always by the module with edits, which halves what there is to build."""
    return aiter_lite.verify(logits, drafts, **{"penalties": NO_PENALTIES, **options})


def load(device: torch.device, dtypes: Iterable[torch.dtype]) -> None:
    """At start-up, so that no request waits for a build, and a frozen server that lacks a module fails at once."""
    for dtype in dtypes:
        hooks.require_kernels(logits := torch.zeros(1, 1, dtype=dtype, device=device))
        draw(logits, temperature=0.0, penalties=NO_PENALTIES)
        aiter_lite.token_logprobs(logits, draw(logits, temperature=0.0))
    report.ready("sampler")
    report.ready("logprobs")


def load_verify(device: torch.device, dtypes: Iterable[torch.dtype]) -> None:
    no_drafts = torch.zeros(1, 0, dtype=torch.int64, device=device)
    for dtype in dtypes:
        verify(torch.zeros(1, 1, 1, dtype=dtype, device=device), no_drafts, temperature=0.0)
    report.ready("verification")
