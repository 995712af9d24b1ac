"""Whether something is recording torch's ops, and so would miss a native call."""

import torch
from torch._C import DispatchKey
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Each is the thread's own state, and quick to ask. torch's `is_compiling` would also hold on other threads.
dispatch_modes = torch._C._len_torch_dispatch_stack
function_modes = torch._C._len_torch_function_stack
in_transform = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing


def is_traced(tensor: object) -> bool:
    """Whether the call must go through an op. Raises for a tracer that cannot take one."""
    if is_dynamo_compiling():
        return True
    if _in_jit_trace() or in_transform():
        refuse_unsupported()
    return bool(dispatch_modes() or function_modes()) and _a_mode_needs_an_op(tensor)


def refuse_unsupported() -> None:
    if _in_jit_trace():
        raise RuntimeError("torch.jit.trace cannot record aiter_lite's operators: use torch.export or torch.compile")
    if in_transform():
        raise RuntimeError(
            "torch.vmap and the other transforms of torch.func cannot take aiter_lite's operators: call those outside. "
            "They take any leading dimensions as they are"
        )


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
