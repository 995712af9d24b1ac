"""The torch code that serves devices with no kernels, on CPU tensors."""

from aiter_lite import fallback
from aiter_lite.ops import loading, module_align, module_fused, module_sample, module_topk
from platforms.base import Platform

OTHER_DEVICE = Platform("other-device", None, fallback.load)
PLATFORMS = [OTHER_DEVICE]
CHECKERS = ["kernels", "torch"]


def check_with(checker, monkeypatch):
    """For the tests of errors. Unlike the Platform, this leaves a meta tensor to be refused."""
    if checker == "torch":
        load = loading.load
        monkeypatch.setattr(
            loading,
            "load",
            lambda shape, on, name: load(shape, on, name) if on.type == "meta" else fallback.load(shape),
        )
        monkeypatch.setattr(loading, "most_fused_rows", lambda *_: 0)
        for module in (module_align, module_fused, module_sample, module_topk):
            monkeypatch.setattr(module, "_loaded", {})
