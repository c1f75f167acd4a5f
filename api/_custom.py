"""Public names for rules that users write."""

from .gradgen import gradient_op as _gradient_op  # noqa: F401  (registers its importer)
from .gradgen.custom import custom_gradient as custom_gradient
from .gradgen.custom import jvp_rule as jvp_rule
