"""The tensors of the samplers' cases. Each is named by its keyword, or as in "penalties.counts" by its place in one."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from aiter_lite.harness.case import Tensors
from aiter_lite.harness.inputs import INF, hard_rows, peaked, randint, randn, repeat_rows
from aiter_lite.ops.sampling.edits import MAX_BIASES, LogitBias, Penalties, pack_tokens

HARD_BATCH = 52  # all of hard_vocab_rows

# What takes each of a GPU's paths: a few candidates, a full list of them, more than it holds, and for top-p alone the
# shortlist or the histograms, as the row is peaked or flat.
FILTERS: list[dict[str, Any]] = [
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 700},
    {"top_k": 2000, "min_p": 0.1},
    {"top_p": 0.9},
]
_BY_ROW = [*FILTERS, {}, {"top_p": 0.5, "min_p": 0.2}, {"top_k": 300, "top_p": 0.3}]  # the last two tell orders apart


@functools.lru_cache(4)  # a dtype's cases share four sizes
def hard_vocab_rows(vocab: int, dtype: torch.dtype) -> Tensor:
    return torch.cat([hard_rows(vocab, dtype), peaked(4, vocab, dtype=dtype)])


def cycle(values: Sequence[float], count: int) -> Tensor:
    return repeat_rows(torch.tensor(values), count)


def keywords_of(inputs: Tensors) -> dict[str, Any]:
    """All but the logits."""
    found: dict[str, Any] = {name: tensor for name, tensor in inputs.items() if name != "logits" and "." not in name}
    for group, kind in (("logit_bias", LogitBias), ("penalties", Penalties)):
        if parts := {name.partition(".")[2]: each for name, each in inputs.items() if name.startswith(f"{group}.")}:
            found[group] = kind(**parts)
    return found


def hard_filters(count: int) -> Tensors:
    """Any 28 in a row have each filter at each temperature."""
    off = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
    filters = {name: cycle([(off | each)[name] for each in _BY_ROW], count) for name in off}
    return filters | {"temperature": cycle([0.5, 1.0, 1.5, 0.0], count)}


def hard_index(length: int, count: int) -> Tensor:
    """Into `count` entries: backwards, with some before the first and after the last."""
    index = count - 1 - torch.arange(length) % count
    index[3::11], index[8::11] = -1, count
    return index


def hard_edits(forms: Collection[str], leading: Sequence[int], vocab: int, requests: int, slots: int) -> Tensors:
    """For logits [*leading, vocab]. They reach so many tokens that nearly every row's result depends on them."""
    found, rows, words = {}, math.prod(leading), (vocab + 31) // 32
    if "bitmask" in forms:
        masks = _random_words(rows, words, seed=1)
        masks[1::5], masks[2::13], masks[4::5, 3:] = -1, 0, 0
        found["bitmask"] = masks.view(*leading, words)
    if "bitmask_rows" in forms:  # with masks narrower than the logits
        found |= {"bitmask": _random_words(5, words - 2, seed=2), "bitmask_rows": hard_index(rows, 5).view(*leading)}
    if "bias" in forms or "flat_bias" in forms:
        width = MAX_BIASES if "bias" in forms else 40
        ids, values = randint(-9, vocab + 9, slots, width, seed=3), randn(slots, width, seed=4) * 4
        ids[:, 2], values[:, 0], values[:, 5::7] = ids[:, 0], 30, -INF  # the 30 is replaced
        if "bias" in forms:
            bias = {"token_ids": ids, "values": values, "lengths": cycle([40, width, 0, 3, width + 1, -1], slots)}
        else:
            bias = {"token_ids": ids.int().flatten(), "values": values.flatten(), "starts": torch.arange(slots) * width}
        found |= {f"logit_bias.{name}": tensor for name, tensor in bias.items()}
    if "penalties" in forms or "penalty_rows" in forms:
        count = slots if "penalties" in forms else 9
        penalties = {
            "counts": randint(-4, 4, count, vocab, seed=5).clamp(min=0).int(),
            "prompt_mask": _random_words(count, words, seed=6),
            "repetition": cycle([1.3, 1.0, 0.7, 1.0, 2.0], count),
            "frequency": cycle([0.4, 0.0, 0.0, -0.3, 1.0], count),
            "presence": cycle([0.2, 0.0, 0.0, 1.5, -0.5], count),
        } | ({} if "penalties" in forms else {"rows": hard_index(requests, count)})
        found |= {f"penalties.{name}": tensor for name, tensor in penalties.items()}
    return found


def usual_edits(leading: Sequence[int], vocab: int, device: torch.device) -> Tensors:
    """A grammar that allows half the tokens, and three penalties after 500 tokens of prompt and 400 generated."""
    requests, bitmask = leading[0], _random_words(*leading, (vocab + 31) // 32, seed=1).to(device)
    counts = torch.zeros(requests, vocab, dtype=torch.int32, device=device)
    strengths = {"repetition": 1.1, "frequency": 0.2, "presence": 0.2}
    penalties = {
        "counts": counts.scatter_(1, randint(0, vocab, requests, 200, device=device, seed=2), 2),
        "prompt_mask": pack_tokens(randint(0, vocab, requests, 500, seed=3), vocab).to(device),
        **{name: torch.full((requests,), strength, device=device) for name, strength in strengths.items()},
    }
    return {"bitmask": bitmask} | {f"penalties.{name}": tensor for name, tensor in penalties.items()}


def _random_words(*shape: int, seed: int) -> Tensor:
    return randint(-(2**31), 2**31, *shape, seed=seed).int()
