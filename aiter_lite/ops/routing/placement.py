"""Where an expert-parallel engine keeps each expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from aiter_lite.core import arguments
from aiter_lite.core.arguments import MAX_EXPERTS
from aiter_lite.core.overlap import overlaps_itself


class Placement(NamedTuple):
    """Spreads each expert's tokens over its replicas, for expert-parallel load balancing.

    Token t's pick e becomes `replicas[e, t % counts[e]]`, or -1 if that count is not in 1..R or that replica not in
    0..P-1. Its weight stays. Shared experts are numbered from P. Every call reads the tensors anew.

    Args:
        replicas: [E, R] integers, the physical experts that hold each expert.
        counts: [E] integers, how many of those count.
        num_physical: P.
        load: [P] integers. Each placed pick adds 1 there.
        record: one bool on the device. While it is false, `load` stays as it is.
    """

    replicas: Tensor
    counts: Tensor
    num_physical: int
    load: Tensor | None = None
    record: Tensor | None = None


NAMES = {name: f"placement.{name}" for name in Placement._fields}


def checked(placement: object) -> Placement:
    """Its types, on every call."""
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be an aiter_lite.Placement, got {type(placement).__name__}")
    replicas, counts, num_physical, load, record = placement
    if record is not None and load is None:
        raise ValueError("placement.load must be passed with placement.record, got None")
    return Placement(
        arguments.tensor(NAMES["replicas"], replicas),
        arguments.tensor(NAMES["counts"], counts),
        arguments.integer(NAMES["num_physical"], num_physical, 1, MAX_EXPERTS),
        None if load is None else arguments.tensor(NAMES["load"], load),
        None if record is None else arguments.tensor(NAMES["record"], record),
    )


def check_tables(placement: Placement, num_experts: int) -> None:
    """Its dtypes and shapes, as a module checks them."""
    replicas, counts, num_physical, load, record = placement
    shape = list(arguments.id_tensor(NAMES["replicas"], replicas).shape)
    if not (len(shape) == 2 and shape[0] == num_experts and 1 <= shape[1] <= MAX_EXPERTS):
        rule = f"have shape [{num_experts}, R], with R from 1 to {MAX_EXPERTS}"
        raise ValueError(f"placement.replicas must {rule}, got {shape}")
    for name, tensor, length, each in (("counts", counts, num_experts, ""), ("load", load, num_physical, "physical ")):
        if tensor is not None and arguments.id_tensor(NAMES[name], tensor).shape != (length,):
            rule = f"have shape [{length}], a count for each {each}expert"
            raise ValueError(f"{NAMES[name]} must {rule}, got {list(tensor.shape)}")
    if load is not None and overlaps_itself(load):
        raise ValueError(f"placement.load must have elements that do not overlap, got strides {load.stride()}")
    if record is not None and record.dtype != torch.bool:
        raise TypeError(f"placement.record must have dtype torch.bool, got {record.dtype}")
    if record is not None and record.numel() != 1:
        raise ValueError(f"placement.record must have one element, got {list(record.shape)}")
