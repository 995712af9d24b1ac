"""How an operator runs: as a native module, or in plain torch. Each has a `load`."""
