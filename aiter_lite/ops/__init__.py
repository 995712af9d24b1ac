"""The families of operators. Import their functions from `aiter_lite`."""
