"""Rewrites for speed, which need to know what else uses a value."""
