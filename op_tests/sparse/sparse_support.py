"""What the tests of `ragged_topk` share."""

import torch
from support import is_untouched, poisoned

from aiter_lite import ragged_topk
from aiter_lite.harness.compare import require_equal
from aiter_lite.ops.sparse import reference


def selected(scores, k, **options):
    """`ragged_topk` into the middle of a poisoned buffer. Lists become int32 tensors."""
    buffer = poisoned(len(scores) + 2, k + 3, dtype=torch.int32, device=scores.device)
    out = buffer[1:-1, 1 : k + 1]
    assert ragged_topk(scores, k, out=out, **_tensors(options, scores.device)) is out
    assert all(map(is_untouched, (buffer[0], buffer[-1], buffer[:, :1], buffer[:, k + 1 :])))
    return out


def checked(scores, k, **options):
    """`selected`, compared with the reference."""
    out = selected(scores, k, **options)
    require_equal("positions", out, reference.ragged_topk(scores, k, **_tensors(options, scores.device)))
    return out


def _tensors(options, device):
    return {
        name: torch.tensor(value, dtype=torch.int32, device=device) if isinstance(value, list) else value
        for name, value in options.items()
    }
