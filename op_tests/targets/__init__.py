"""Each kind of hardware, without it: cross-compilers, stand-in drivers and the emulator."""
