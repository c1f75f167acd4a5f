"""Public names for running and checking models."""

from .runtime.check import check as check
from .runtime.report import CheckError as CheckError
from .runtime.session import Session as Session
