"""Quantised weights, casts and FP8 training recipes."""
