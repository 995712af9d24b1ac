"""The types that the modules take, for the operators that call them and the fallback that stands in for them."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.uint32, torch.int64)
LARGEST_FLOAT32 = torch.finfo(torch.float32).max
MOST_EXPERTS = 65536


class Report(enum.IntEnum):
    """What `sample` writes beside each token, as in kernels/sampling/batch.h."""

    LOGPROB = 0
    RAW_LOGPROB = 1
    PROBABILITY = 2


class Options(NamedTuple):
    """The vocabulary operators' checked options, in the order of kernels/sampling/batch.h."""

    temperature: float | Tensor = 1.0
    top_k: int | Tensor = 0
    top_p: float | Tensor = 1.0
    min_p: float | Tensor = 0.0
    seed: int | Tensor = 0
    offset: int | Tensor = 0
    entropy: int | Tensor = 0


# Of the options that a caller may give as a tensor.
OPTION_DTYPES = {
    name: (*FLOAT_DTYPES, torch.float64) if isinstance(default, float) else (torch.int32, torch.int64)
    for name, default in Options._field_defaults.items()
    if name != "entropy"
}
