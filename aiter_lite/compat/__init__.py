"""Other engines' signatures, over the same kernels."""

from aiter_lite.compat import infiniops, sglang, vllm

__all__ = ["infiniops", "sglang", "vllm"]
