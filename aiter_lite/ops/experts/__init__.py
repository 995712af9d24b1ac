"""The steps before and after the experts: `moe_align` and `moe_sum`."""
