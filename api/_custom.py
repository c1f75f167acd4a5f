"""Public names for rules that users write."""
