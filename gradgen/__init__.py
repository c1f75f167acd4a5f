"""Derivatives: linearize, transpose and batch, with the rules of each primitive."""
