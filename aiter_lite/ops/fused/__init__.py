"""The router in one launch with a neighbour: `gate` and `route_and_align`."""
