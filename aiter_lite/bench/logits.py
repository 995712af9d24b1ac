"""The logits that calls cycle through: random ones, or real ones from a file."""

from pathlib import Path

import safetensors
import torch
from torch import Tensor

INPUT_SETS = 8  # so that large inputs do not stay in the cache
MOST_LOGITS = 2**28  # in one input; the float64 check of a router, or torch's sort, needs some 50 bytes for each


def random_inputs(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(rows, columns, generator=generator, device=device).to(dtype) for _ in range(INPUT_SETS)]


def repeat_rows(real: Tensor, rows: int, first: int = 0) -> Tensor:
    return real[torch.arange(first, first + rows, device=real.device) % len(real)]


def read_logits(path: Path, name: str) -> Tensor:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            if name not in names and len(names) != 1:
                raise ValueError(f"{path} must hold a tensor named {name}, or only one tensor; it has {names[:8]}")
            logits: Tensor = file.get_tensor(name if name in names else names[0])
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {path} as a safetensors file: {error}") from error
    return logits
