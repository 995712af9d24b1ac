"""Seeded inputs, ordinary and troublesome, real ones from a file, and poisoned outputs."""

from pathlib import Path
from typing import Literal

import safetensors
import torch
from torch import Tensor

Device = torch.device | str
Layout = Literal["packed", "unaligned", "strided"]

CPU = torch.device("cpu")
INF, NAN = float("inf"), float("nan")
INPUT_SETS = 8  # that timed calls cycle through, so that large inputs do not stay in the cache
MAX_LOGITS = 2**28  # in one input; the float64 check of a router, or torch's sort, needs some 50 bytes for each
POISON_BYTE = 0x5A
MARGIN = 128  # elements before and after an output, which leave it aligned


def normal(*shape: int, dtype: torch.dtype = torch.float32, device: Device = "cpu", seed: int = 0) -> Tensor:
    """Like `peaked`, it is drawn on the device, since it may be large."""
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), dtype=dtype, device=device)


def peaked(*shape: int, dtype: torch.dtype = torch.float32, device: Device = "cpu", seed: int = 0) -> Tensor:
    """Like a model's logits: a normal bulk, and an exponential tail that leaves a few tokens most of the mass."""
    generator = torch.Generator(device).manual_seed(seed)
    tail = torch.empty(shape, device=device).exponential_(1 / 1.5, generator=generator)
    return tail.add_(torch.randn(shape, generator=generator, device=device), alpha=2).to(dtype)


def randn(*shape: int, dtype: torch.dtype = torch.float32, device: Device = "cpu", seed: int = 0) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def randint(low: int, high: int, *shape: int, device: Device = "cpu", seed: int = 0) -> Tensor:
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def random_bits(*shape: int, dtype: torch.dtype, device: Device = "cpu", seed: int = 0) -> Tensor:
    """Any bit pattern: NaNs, infinities and subnormals included."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    bits = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return bits.view(dtype).to(device)


def hard_logits(experts: int, dtype: torch.dtype, device: Device = "cpu", seed: int = 0) -> Tensor:
    """Rows of every kind that troubles a selection."""
    plain = randn(12, experts, seed=seed)
    specials = torch.tensor(
        [NAN, -NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0, torch.finfo(dtype).max, torch.finfo(dtype).min]
    )
    choices = torch.randint(len(specials), (6, experts), generator=torch.Generator().manual_seed(seed))
    ramp = torch.arange(experts)[None]
    kinds = [
        plain,
        plain.round(),
        plain * 20,
        plain.where(plain > 1.5, -INF),
        plain.where(plain > 0, NAN),
        specials[choices],
        specials[4 + choices % 2],
        specials[:, None].expand(-1, experts),
        ramp * 0.25,
        ramp * -0.25,
        # In float32 these differ only in the bits that a GPU key gives up for its id.
        1 + ramp * 2.0**-23,
        -3 + plain * 2.0**-18,
        plain.mul(4).round() * (1 + randn(12, experts, seed=seed + 1).round() * 2.0**-22),
    ]
    rows = [kind.to(dtype) for kind in kinds] + [random_bits(8, experts, dtype=dtype, seed=seed)]
    return torch.cat(rows).to(device)


def hard_rows(vocab: int, dtype: torch.dtype, device: Device = "cpu", seed: int = 0) -> Tensor:
    """One or two rows of every kind that troubles a selection, and those that overflow a fast path."""
    plain = randn(vocab, seed=seed)
    index = torch.arange(vocab)
    kinds = [
        torch.zeros(vocab),
        torch.full((vocab,), -INF),
        torch.full((vocab,), torch.nan),
        torch.full((vocab,), INF),
        plain.sort().values,
        plain.sort(descending=True).values,
        (index % 2).float(),
        plain.where(index % 997 == 5, -INF),
        plain.where(index >= vocab - 3, -INF),
        plain * 0.01,
        plain * 2 + 25 * (index == 0),
        plain * 2 + 25 * (index == vocab - 1),
        torch.where(index == vocab // 2, 17.0, 0.0),
        plain * 1e-41,
        plain[index // 32],
        torch.where(index == vocab // 2, 5.0, 0.0),
        plain + 9 * (index // 32 % 128 < 10),
        # Two huge ties, and a stray value at every scale above them: each histogram removes only a few strays.
        torch.where(index % 2500 == 0, 2 ** (index / -1300), 1e-40 * (index // 32 % 2)),
    ]
    return torch.cat([torch.stack(kinds).to(dtype), hard_logits(vocab, dtype, seed=seed)[::4]]).to(device)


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


def poisoned(*shape: int, dtype: torch.dtype, gap: int = 0, device: Device = "cpu") -> Tensor:
    """A view into the middle of a poisoned buffer, whose rows are `gap` elements apart."""
    padded = torch.Size([*shape[:-1], shape[-1] + gap])
    buffer = torch.full(
        ((padded.numel() + 2 * MARGIN) * dtype.itemsize,), POISON_BYTE, dtype=torch.uint8, device=device
    )
    return buffer.view(dtype)[MARGIN:-MARGIN].view(padded)[..., : shape[-1]]


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    """The same values. What lies between their rows or columns would win if a kernel read it."""
    if layout == "packed":
        return values.contiguous()
    width = values.shape[-1]
    wide = values.new_full((*values.shape[:-1], 2 * width + 1), torch.inf)
    return (wide[..., 1 : width + 1] if layout == "unaligned" else wide[..., 1::2]).copy_(values)
