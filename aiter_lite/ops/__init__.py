"""The operators. Import them from `aiter_lite`."""
