"""The top-k of sparse attention."""
