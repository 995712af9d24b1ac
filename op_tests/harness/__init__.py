"""`aiter-lite bench`, `check` and `tune`."""
