"""`topk`, `sample` and `mask_logits`, on every device and across processes."""
