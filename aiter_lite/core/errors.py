"""The library's own exception. Bad arguments raise ValueError or TypeError."""


class BuildError(RuntimeError):
    """A module could not be compiled, stored or loaded. The message gives the cause and the remedy."""
