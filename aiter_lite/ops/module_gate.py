"""The model-specific routing steps, and the checks of their arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from aiter_lite.native import MOST_EXPERTS as MOST_EXPERTS
from aiter_lite.ops import arguments

SMALLEST_CAP = 1e-30  # float32 must hold its inverse


class Gate(NamedTuple):
    """What a call adds to plain routing. Made by `gate`, which checks it."""

    dialect: str  # see dispatch.Routing
    num_groups: int
    topk_groups: int
    # These go to the module, in the order of kernels/routing/call.h.
    num_valid: Tensor | None
    hash_table: Tensor | None
    token_ids: Tensor | None
    softcap: float
    shared_weight: float = 0.0  # of SGLang's shared experts, which have no logits


def gate(
    names: Mapping[str, str],
    dialect: str = "route",
    num_groups: Any = 1,
    topk_groups: Any = 1,
    num_valid: Any = None,
    hash_table: Any = None,
    token_ids: Any = None,
    softcap: Any = 0.0,
) -> Gate:
    """Checks all that does not depend on the logits. The guards only spare ordinary values the full checks."""
    if type(num_groups) is not int or type(topk_groups) is not int or not 1 <= topk_groups <= num_groups:
        num_groups = arguments.integer(names["num_groups"], num_groups, 1, MOST_EXPERTS)
        topk_groups = arguments.integer(names["topk_groups"], topk_groups, 1, num_groups, f" ({names['num_groups']})")
    if type(softcap) is not float or softcap:
        softcap = arguments.finite(names["softcap"], softcap)
        if softcap and softcap < SMALLEST_CAP:
            raise ValueError(f"{names['softcap']} must be at least {SMALLEST_CAP}, or 0 for no cap, got {softcap}")
    if num_valid is not None:
        arguments.tensor(names["num_valid"], num_valid)
    if hash_table is not None or token_ids is not None:
        if hash_table is None or token_ids is None:
            given, missing = ("token_ids", "hash_table") if hash_table is None else ("hash_table", "token_ids")
            raise ValueError(f"{names[missing]} must be passed with {names[given]}, got None")
        arguments.tensor(names["hash_table"], hash_table)
        arguments.tensor(names["token_ids"], token_ids)
    return Gate(dialect, num_groups, topk_groups, num_valid, hash_table, token_ids, softcap)


def check_groups(names: Mapping[str, str], options: Gate, num_experts: int, k: int) -> None:
    if num_experts % options.num_groups:
        raise ValueError(f"{names['num_groups']} must divide the {num_experts} experts, got {options.num_groups}")
    eligible = num_experts // options.num_groups * options.topk_groups
    if k > eligible and options.hash_table is None:
        raise ValueError(
            f"{names.get('k', 'k')} must be at most {eligible}, the number of experts in the best "
            f"{options.topk_groups} ({names['topk_groups']}) of {options.num_groups} groups, got {k}"
        )
