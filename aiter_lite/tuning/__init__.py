"""`aiter-lite tune`, which measures what aiter_lite/tuned.py then reads."""
