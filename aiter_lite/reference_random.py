"""The random numbers that a seed gives `sample`, sharing nothing with the kernels."""

import torch
from torch import Tensor


def uniforms(seed: int | Tensor, offset: int | Tensor, rows: int) -> Tensor:
    """Each row's number in [0, 1), in float64 on the CPU. Rows that share a seed differ by their place."""
    seeds, offsets = (torch.as_tensor(option).flatten().expand(rows).tolist() for option in (seed, offset))
    streams = [0] * rows if isinstance(seed, Tensor) else range(rows)
    shares = [philox(*numbers) % 2**64 / 2**64 for numbers in zip(seeds, offsets, streams, strict=True)]
    return torch.tensor(shares, dtype=torch.float64)


def philox(key: int, counter_low: int, counter_high: int) -> int:
    """Philox4x32-10 in Python's integers. The first word of each is the lowest."""
    word = 2**32
    (b, a), (d, c) = divmod(counter_low, word), divmod(counter_high, word)
    for step in range(10):
        first, second = divmod(a * 0xD2511F53, word), divmod(c * 0xCD9E8D57, word)
        keys = (key + step * 0x9E3779B9) % word, (key // word + step * 0xBB67AE85) % word
        a, b, c, d = second[0] ^ b ^ keys[0], second[1], first[0] ^ d ^ keys[1], first[1]
    return a + b * word + c * word**2 + d * word**3
