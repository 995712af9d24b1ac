"""Building, caching and serving frozen, with real compilers and processes."""
