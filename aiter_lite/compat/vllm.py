"""vLLM's signatures, as of its version 0.35."""

from torch import Tensor

from aiter_lite.ops import arguments, module_sample

__all__ = ["apply_top_k_top_p"]

_NAMES = {"values": "logits", "top_k": "k", "top_p": "p"}


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
    """`mask_logits` in place, with a k and a p for each row. With neither, the logits are returned untouched.

    `has_topp_only_rows` is a hint for vLLM's own kernels, and changes no result.
    """
    module_sample.count_columns("logits", logits)
    arguments.flag("has_topp_only_rows", has_topp_only_rows)
    if k is not None or p is not None:
        options = module_sample.Options(
            top_k=0 if k is None else module_sample.integer_option("k", k),
            top_p=1.0 if p is None else module_sample.real_option("p", p),
        )
        module_sample.run(_NAMES, "mask_logits", logits, logits, None, options)
    return logits
