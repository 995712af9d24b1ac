"""The search behind `aiter-lite tune`."""
