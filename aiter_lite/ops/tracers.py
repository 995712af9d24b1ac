"""Whether something is recording torch's ops, and so would miss a native call."""

import torch
from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def is_traced(tensor: object) -> bool:
    """Whether the call must go through an op. Raises for a tracer that cannot take one.

    All these are the thread's own state. torch's `is_compiling` would also hold on other threads.
    """
    if is_dynamo_compiling():
        return True
    if _is_tracing():
        raise RuntimeError("torch.jit.trace cannot record aiter_lite's operators: use torch.export or torch.compile")
    if _are_functorch_transforms_active():
        raise RuntimeError(
            "torch.vmap and the other transforms of torch.func cannot take aiter_lite's operators: call those outside. "
            "They take any leading dimensions as they are"
        )
    # Every call comes by, and counting the modes is quicker than asking what they do.
    return (_len_torch_dispatch_stack() > 0 or _len_torch_function_stack() > 0) and _a_mode_needs_an_op(tensor)


def _a_mode_needs_an_op(tensor: object) -> bool:
    if _is_on(DispatchKey.PreDispatch):
        return True
    if not _is_on(DispatchKey.Python):
        return False
    modes = _get_current_dispatch_mode_stack()
    if any(mode.is_infra_mode() for mode in modes):  # torch's own tracers, whose tensors may be fake
        return True
    # Selective checkpointing may replay an op by its results alone, and ours have none.
    if any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes):
        return False
    # On other devices the operators are torch's ops, which a mode sees.
    return not isinstance(tensor, torch.Tensor) or tensor.is_cpu or tensor.is_cuda


def _is_on(key: DispatchKey) -> bool:
    included = torch._C._dispatch_tls_is_dispatch_key_included(key)
    return included and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)
