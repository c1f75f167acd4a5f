"""ONNX nodes as primitives. Each module of an operator family registers its importers."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
