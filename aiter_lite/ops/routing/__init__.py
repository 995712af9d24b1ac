"""MoE routing: `route`, which every router's signature comes to."""
