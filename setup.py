"""Install `api/` as the package `onnxgrad`, and the other source folders as its subpackages."""

from setuptools import find_packages, setup

LAYERS = ("builder", "export", "gradgen", "runtime")
FOLDERS = {"onnxgrad": "api"} | {f"onnxgrad.{layer}": layer for layer in LAYERS}
NESTED = [f"{top}.{name}" for top, folder in FOLDERS.items() for name in find_packages(folder)]

setup(package_dir=FOLDERS, packages=[*FOLDERS, *NESTED])
