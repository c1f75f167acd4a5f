"""Public names for running and checking models."""

from .runtime.session import Session as Session
