"""What all operators share: the tables, the checks, streams, CuPy, and the package itself."""
