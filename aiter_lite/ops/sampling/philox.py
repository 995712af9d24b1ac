"""kernels/common/philox.h on int64 tensors, with no step that overflows."""

from torch import Tensor

WORD = 2**32 - 1


def philox(key: Tensor, counter_low: Tensor, counter_high: Tensor) -> Tensor:
    """The upper 62 of the kernels' 64 random bits. A negative argument stands for 2^64 more."""
    (key_low, key_high), (a, b), (c, d) = ((x & WORD, x >> 32 & WORD) for x in (key, counter_low, counter_high))
    for _ in range(10):
        (first_high, first_low), (second_high, second_low) = _product(a, 0xD2511F53), _product(c, 0xCD9E8D57)
        a, b, c, d = second_high ^ b ^ key_low, second_low, first_high ^ d ^ key_high, first_low
        key_low, key_high = (key_low + 0x9E3779B9) & WORD, (key_high + 0xBB67AE85) & WORD
    return b * 2**30 + (a >> 2)


def _product(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """Its high and low words. Both factors are so near 2^32 that the product with the difference fits."""
    short = word * (factor - 2**32)
    return word + (short >> 32), short & WORD
