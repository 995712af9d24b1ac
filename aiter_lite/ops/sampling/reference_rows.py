"""For the reference: each row's options, edited logits and random number, from the arguments of its call."""

from typing import Any

import torch
from torch import Tensor

INF, LARGEST = float("inf"), torch.finfo(torch.float32).max
DRAW, ACCEPTANCE, AFTER_DRAFTS = range(3)  # what a random number is for
_FILTERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_OTHERS = {"seed", "offset", "generator", "out", "order", "slots", "bitmask", "bitmask_rows", "logit_bias", "penalties"}


def as_rows(logits: Tensor) -> Tensor:
    return logits.detach().reshape(-1, logits.shape[-1])


def clamped(option: float | Tensor, default: float, least: float, most: float, device: torch.device) -> Tensor:
    """An option as a float32 column. NaN means the default."""
    values = torch.as_tensor(option, dtype=torch.float64, device=device).detach().float().reshape(-1, 1)
    return values.nan_to_num(default, INF, -INF).clamp(least, most)


class Rows:
    """The rows of a call, or some of them, with the public functions' keyword arguments.

    Only for `verify` do the two numberings differ: `requests` gives each row's request, and `rows` its place among
    the call's logits.
    """

    def __init__(
        self, logits: Tensor, options: dict[str, Any], requests: Tensor | None = None, rows: Tensor | None = None
    ) -> None:
        if unknown := options.keys() - _FILTERS.keys() - _OTHERS:
            raise TypeError(f"the reference has no option {min(unknown)}")
        self.options = {name: value for name, value in options.items() if value is not None}
        self.logits, self.device = as_rows(logits), logits.device
        self.rows = torch.arange(len(self.logits), device=self.device) if rows is None else rows
        self.requests = self.rows if requests is None else requests
        self.order: str = self.options.get("order", "transformers")
        self.bias, self.penalties = options.get("logit_bias"), options.get("penalties")

        vectors, matrices = [options.get(name) for name in (*_FILTERS, "seed")], []
        if self.bias is not None:
            vectors += [self.bias.lengths, self.bias.starts]
            matrices += [self.bias.token_ids] * (self.bias.starts is None)
        if self.penalties is not None and self.penalties.rows is None:
            vectors, matrices = [*vectors, *self.penalties[2:5]], [*matrices, *self.penalties[:2]]
        self.slots = self._entries(options.get("slots"), vectors, matrices)

    def filters(self) -> dict[str, Any]:
        """As keyword arguments of a Distribution."""
        picked = {name: self._pick(self.options.get(name, default), self.slots) for name, default in _FILTERS.items()}
        return picked | {"order": self.order}

    def with_slots(self) -> Tensor:
        """The logits, but -inf throughout where the slot is out of range."""
        return self.logits.where(self.slots[:, None] >= 0, -INF)

    def edited(self, drafted: Tensor | None = None) -> Tensor:
        """In float32, with each step rounded. `drafted`, [rows, V], adds to the penalties' counts."""
        x = self.with_slots().float()
        bias: Tensor | float = 0.0 if self.bias is None else self._biases()
        if self.penalties is None:
            x = x + bias
        else:
            seen, repetition, penalty = self._penalties(drafted)
            x = x - penalty if self.order == "sglang" else x + bias
            x = torch.where(x > 0, x / repetition, x * repetition).where(seen, x)
            x = x + bias if self.order == "sglang" else x - penalty
        if "bitmask" in self.options:
            x = x.where(self._allowed(), -INF)
        return x.nan_to_num(-INF, INF, -INF)

    def uniforms(self, purpose: int = DRAW, steps: Tensor | None = None, own_offsets: bool = False) -> Tensor:
        """Each row's number in [0, 1), or NaN where it comes from the generator. `steps` add to the offsets."""
        seed, offset = self.options.get("seed", -1), self.options.get("offset", 0)
        count = len(self.rows)
        if not isinstance(seed, Tensor):
            seeds = [seed] * count
        elif seed.dtype == torch.uint64:
            seeds = [s % 2**64 for s in self._pick(seed.view(torch.int64), self.slots).tolist()]
        else:
            seeds = self._pick(seed, self.slots).tolist()
        streams = [0] * count if isinstance(seed, Tensor) and seed.dim() else self.requests.tolist()
        offsets = self._pick(offset, self.rows if own_offsets else self.requests).clamp(min=0).tolist()
        added = [0] * count if steps is None or own_offsets else steps.tolist()
        shares = [
            _share(key, first + step, stream + (purpose << 60)) if key >= 0 else torch.nan
            for key, first, step, stream in zip(seeds, offsets, added, streams, strict=True)
        ]
        return torch.tensor(shares, dtype=torch.float64, device=self.device)

    def _pick(self, option: float | Tensor, entries: Tensor) -> Tensor:
        """Each row's value. Where its entry is -1, any will do."""
        if not isinstance(option, Tensor):
            is_whole = isinstance(option, int) and option < 2**63
            option = torch.tensor(option, dtype=torch.int64 if is_whole else torch.float64)
        values = option.detach().to(self.device).reshape(-1)
        if len(values) == 0:
            return values.new_zeros(len(entries))
        return values.expand(len(entries)) if option.dim() == 0 else values[entries]

    def _pick_rows(self, matrix: Tensor, entries: Tensor) -> Tensor:
        """Each row's row of it, which is zeros where the entry is -1."""
        matrix = matrix.to(self.device).flatten(0, -2)
        picked = matrix.new_zeros(len(entries), matrix.shape[1])
        picked[entries >= 0] = matrix[entries[entries >= 0]]
        return picked

    def _entries(self, index: Tensor | None, vectors: list[Any], matrices: list[Any]) -> Tensor:
        """Each row's index into these tensors, or -1."""
        if index is None:
            return self.requests
        lengths = [vector.numel() for vector in vectors if isinstance(vector, Tensor) and vector.dim()]
        lengths += [matrix.shape[:-1].numel() for matrix in matrices if matrix is not None]
        return _in_range(self._pick(index, self.requests), min(lengths, default=2**63 - 1))

    def _allowed(self) -> Tensor:
        masks, index = self.options["bitmask"], self.options.get("bitmask_rows")
        entries = self.rows if index is None else _in_range(self._pick(index, self.rows), masks.shape[:-1].numel())
        return _unpacked(self._pick_rows(masks, entries), self.logits.shape[1]) | (entries < 0)[:, None]

    def _biases(self) -> Tensor:
        ids, values, lengths, starts = self.options["logit_bias"]
        width, columns = ids.shape[-1], self.logits.shape[1]
        ids, values = ids.flatten().tolist(), values.flatten().tolist()
        counted = None if lengths is None else self._pick(lengths, self.slots).tolist()
        bounds = None if starts is None else [*starts.flatten().tolist(), width]
        biases: dict[int, float] = {}
        for row, slot in enumerate(self.slots.tolist()):
            if slot < 0 or (bounds and bounds[slot] < 0):
                continue
            if bounds is None:
                first, end = slot * width, (slot + 1) * width
            else:
                first, end = bounds[slot], min(bounds[slot] + 1024, width if counted else bounds[slot + 1], width)
            places = range(first, min(end, first + counted[row]) if counted else end)
            biases |= {row * columns + ids[i]: values[i] for i in places if 0 <= ids[i] < columns}
        dense = torch.zeros(self.logits.shape, dtype=torch.float32, device=self.device)
        dense.view(-1)[self.rows.new_tensor(list(biases))] = dense.new_tensor(list(biases.values()))
        return dense

    def _penalties(self, drafted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that repetition applies to, its strength, and what frequency and presence subtract."""
        given_counts, prompt, *strengths, index = self.options["penalties"]
        entries = self.slots if index is None else self._entries(index, strengths, [given_counts, prompt])
        repetition, frequency, presence = (
            clamped(self._pick(strength, entries), neutral, least, LARGEST, self.device).where(
                entries[:, None] >= 0, neutral
            )
            for strength, neutral, least in zip(strengths, (1, 0, 0), (2.0**-126, -LARGEST, -LARGEST), strict=True)
        )
        counts = torch.zeros_like(self.logits, dtype=torch.int64) if drafted is None else drafted
        if given_counts is not None:
            counts = counts + self._pick_rows(given_counts, entries)
        seen = counts > 0
        if prompt is not None:
            seen = seen | _unpacked(self._pick_rows(prompt, entries), counts.shape[1])
        return seen, repetition, frequency * counts.float() + presence * (counts > 0)


def uniforms(seed: int | Tensor, offset: int | Tensor, rows: int) -> Tensor:
    """Each row's number in [0, 1), in float64 on the CPU. Rows that share a seed differ by their place."""
    seed, offset = (v.flatten().expand(rows) if isinstance(v, Tensor) and v.dim() else v for v in (seed, offset))
    return Rows(torch.empty(rows, 1, device="cpu"), {"seed": seed, "offset": offset}).uniforms()


def philox(key: int, counter_low: int, counter_high: int) -> int:
    """Philox4x32-10 in Python's integers. The first word of each is the lowest."""
    word = 2**32
    (b, a), (d, c) = divmod(counter_low, word), divmod(counter_high, word)
    for step in range(10):
        first, second = divmod(a * 0xD2511F53, word), divmod(c * 0xCD9E8D57, word)
        keys = (key + step * 0x9E3779B9) % word, (key // word + step * 0xBB67AE85) % word
        a, b, c, d = second[0] ^ b ^ keys[0], second[1], first[0] ^ d ^ keys[1], first[1]
    return a + b * word + c * word**2 + d * word**3


def _share(seed: int, offset: int, stream: int) -> float:
    return philox(seed, offset, stream) % 2**64 / 2**64


def _in_range(entries: Tensor, count: int) -> Tensor:
    entries = entries.long()
    return entries.where((entries >= 0) & (entries < count), -1)


def _unpacked(words: Tensor, columns: int) -> Tensor:
    bits = (words[:, :, None] >> torch.arange(32, dtype=words.dtype, device=words.device) & 1).flatten(1).bool()
    return torch.constant_pad_nd(bits, (0, columns - bits.shape[1]), False)
