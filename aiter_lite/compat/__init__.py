"""Other engines' signatures, over the same kernels."""

from aiter_lite.compat import infiniops, vllm

__all__ = ["infiniops", "vllm"]
