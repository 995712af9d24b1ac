"""A model's MoE layer: its router as an object, and the reader of its config."""
