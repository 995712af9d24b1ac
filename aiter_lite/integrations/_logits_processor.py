"""The temperature and `mask_logits`' filters, as a logits processor for transformers' `generate`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softshrink
from transformers import LogitsProcessor

from aiter_lite import mask_logits
from aiter_lite.core import arguments
from aiter_lite.core.arguments import LARGEST_INT64
from aiter_lite.ops.sampling.options import count_columns

_LARGEST_BEST = 4096.0  # float32 resolves a score of this size to 0.05% of its probability
_MAX_PLAIN_TEMPERATURE = 100.0  # far above any usual temperature, and far below those whose quotients underflow
_MIN_TEMPERATURE = 2.0**-200  # here the closest two float32 are 2^51 nats apart, so less would change no probability
_SMALLEST_DIVISOR = 2.0**-100  # float32 holds it and its reciprocal


class MaskLogitsProcessor(LogitsProcessor):
    """Divides the scores by `temperature`, then applies `mask_logits`' three filters.

    The filters spare the `min_tokens_to_keep` best tokens, which beam sampling needs. A temperature other than 1 gives
    float32 scores, and a row whose best would pass ±4096 is shifted first, which keeps its softmax.

    `generate` runs its own warpers afterwards: top_k=50 by default, and any in the model's generation config. Pass it
    `temperature=None, top_k=None, top_p=None, min_p=None` to turn them off.
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        min_tokens_to_keep: int = 1,
    ) -> None:
        self.temperature = arguments.finite("temperature", temperature)
        if self.temperature <= 0:
            raise ValueError(f"temperature must be above 0, got {temperature}: to be greedy, pass do_sample=False")
        self.top_k = arguments.integer("top_k", top_k, -LARGEST_INT64, LARGEST_INT64)
        self.top_p, self.min_p = _share("top_p", top_p), _share("min_p", min_p)
        self.min_tokens_to_keep = arguments.integer("min_tokens_to_keep", min_tokens_to_keep, 1, LARGEST_INT64)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:  # the base class promises a FloatTensor
        count_columns("scores", scores)  # before a cast hides a wrong dtype
        if scores.requires_grad:
            scores = scores.detach()
        if self.min_tokens_to_keep > 1 or self.temperature > _MAX_PLAIN_TEMPERATURE:
            return self._count_then_keep(scores)
        if self.temperature == 1:
            return self._filter(scores).clamp_max_(torch.finfo(scores.dtype).max)  # +inf would make the softmax NaN
        divided = _divide(scores.float(), self.temperature)
        return self._filter(divided, out=divided)

    def _filter(self, scores: Tensor, out: Tensor | None = None) -> Tensor:
        top_k = max(self.top_k, self.min_tokens_to_keep) if self.top_k > 0 else 0
        return mask_logits(scores, top_k=top_k, top_p=self.top_p, min_p=self.min_p, out=out)

    def _count_then_keep(self, scores: Tensor) -> Tensor:
        """The quotients say how many tokens stay. The scores say which, since distinct ones can share a quotient."""
        divided = scores
        if self.temperature != 1:
            scores = scores.float()
            divided = _divide(scores, self.temperature)
        counts = (self._filter(divided) > -math.inf).sum(-1).clamp_min_(self.min_tokens_to_keep)
        dropped = mask_logits(scores, top_k=counts).isneginf()
        largest = torch.finfo(divided.dtype).max
        return divided.clamp(-largest, largest).masked_fill_(dropped, -math.inf)


def _divide(scores: Tensor, temperature: float) -> Tensor:
    """A new tensor with the softmax of float32 `scores` / `temperature`, in which no row's best overflows."""
    temperature = max(temperature, _MIN_TEMPERATURE)
    scores = scores.nan_to_num(nan=-math.inf, neginf=-math.inf)
    # Beam search compares rows, so each is shifted only by its excess over the limit, and an ordinary one by 0.
    limit = min(_LARGEST_BEST * temperature, arguments.LARGEST_FLOAT32)
    scores -= softshrink(scores.amax(-1, keepdim=True), limit)  # a row of -inf becomes NaN, which is masked
    if temperature < _SMALLEST_DIVISOR:
        scores /= _SMALLEST_DIVISOR
        temperature /= _SMALLEST_DIVISOR
    return scores.div_(temperature)


def _share(name: str, value: float) -> float:
    if not 0 <= (number := arguments.finite(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return number
