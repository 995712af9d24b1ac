"""The commands that fill, inspect and empty the cache, and what they share with `bench`."""
