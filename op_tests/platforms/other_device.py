"""The torch code that serves devices with no kernels, on CPU tensors."""

from aiter_lite.backends import portable
from aiter_lite.core import dispatch
from platforms.base import Platform

OTHER_DEVICE = Platform("other-device", None, portable.load)
PLATFORMS = [OTHER_DEVICE]
CHECKERS = ["kernels", "torch"]


def check_with(checker, monkeypatch):
    """For the tests of errors. Unlike the Platform, this leaves a meta tensor to be refused."""
    if checker == "torch":
        target_for = dispatch.target_for
        monkeypatch.setattr(
            dispatch, "target_for", lambda on, *name: target_for(on, *name) if on.type == "meta" else None
        )
        monkeypatch.setattr(dispatch, "loaded", {})
