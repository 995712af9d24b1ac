"""Other engines' signatures, over the same kernels."""

from aiter_lite.compat import infiniops

__all__ = ["infiniops"]
