"""Selection from a vocabulary: `topk`, `sample` and `mask_logits`."""
