"""What a model's stored arrays are: parameters, statistics, fixed numbers, or unknown."""

from .arrays import (
    GENAI,
    Arrays,
    all_nodes,
    form_of,
    module_path,
    parameter_name,
    storage_of,
    with_aliases,
)
from .catalogue import NOT_FLOAT, Parameter, parameters_of
from .layers import ADAPTER_SCOPE, Grid, Layer, Product, linear_layers
from .quantisation import Quantisation

__all__ = [
    "ADAPTER_SCOPE",
    "GENAI",
    "NOT_FLOAT",
    "Arrays",
    "Grid",
    "Layer",
    "Parameter",
    "Product",
    "Quantisation",
    "all_nodes",
    "form_of",
    "linear_layers",
    "module_path",
    "parameter_name",
    "parameters_of",
    "storage_of",
    "with_aliases",
]
