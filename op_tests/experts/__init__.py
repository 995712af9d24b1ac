"""`moe_align` and `moe_sum`, on every device."""
