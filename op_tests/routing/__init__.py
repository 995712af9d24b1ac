"""`route`, `Router` and aiter's routers, on every device."""
