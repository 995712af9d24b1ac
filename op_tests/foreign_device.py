"""A torch device of the type "npu", made of CPU tensors, that refuses what small backends lack and any wait for it.

torch cannot forget a backend, so it lives in the processes of distributed_support.Ranks.
"""

import warnings
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Outcome(NamedTuple):
    result: object  # or the refusal
    arguments: tuple  # after the call
    warnings: list


class Foreign(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="npu:0"
        )
        tensor.host = host
        return tensor

    def untyped_storage(self):
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used outside of Backend")


class Backend(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        own = {id(each.host): each for each in given if isinstance(each, Foreign)}
        device = kwargs.get("device")
        if not own and (device is None or device.type != "npu"):
            return op(*args, **kwargs)
        assert all(isinstance(each, Foreign) for each in given), f"{op} takes a tensor from the host"
        assert not WAITS & set(op.tags), f"{op} waits for the device"
        if device is not None:
            assert device.type == "npu", f"{op} waits for the device"
            kwargs = kwargs | {"device": "cpu"}
        args, kwargs = tree_map_only(Foreign, lambda each: each.host, (args, kwargs))
        result = op(*args, **kwargs)
        dtypes = {each.dtype for each in tree_leaves((given, result)) if torch.is_tensor(each)}
        assert torch.float64 not in dtypes, f"{op} needs a type that the device lacks"
        unsigned = dtypes & {torch.uint32, torch.uint64}
        assert not unsigned or op.is_view or "empty" in op.__name__, f"{op} computes in {unsigned}"
        return tree_map_only(torch.Tensor, lambda each: own[id(each)] if id(each) in own else Foreign(each), result)


def run(ranks, function, arguments, **options):
    """Calls the function on each rank's device, with that rank's tuple of arguments. Returns an Outcome for each."""
    return ranks.each(_serve, [(function, each, options) for each in arguments])


def _serve(call):
    if not hasattr(torch, "npu"):
        _setup_privateuseone_for_python_backend("npu")
    function, arguments, options = call
    foreign, options = tree_map_only(torch.Tensor, Foreign, (arguments, options))
    with Backend(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*foreign, **options)
        except (AssertionError, TypeError, ValueError) as refusal:
            result = refusal
    result = tree_map_only(torch.Tensor, lambda each: each.host, result)
    return Outcome(result, arguments, [(each.category, str(each.message), each.filename) for each in caught])
