"""`gate` and `route_and_align`, on every device and in the emulator."""
