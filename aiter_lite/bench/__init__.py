"""The measurements behind `aiter-lite bench` and the op_tests sweeps."""
