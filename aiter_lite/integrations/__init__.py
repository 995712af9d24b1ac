"""Puts the operators into other packages. Each module imports its own package, so each of those is optional."""
