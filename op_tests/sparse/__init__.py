"""`ragged_topk`, on every device."""
