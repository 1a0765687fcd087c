"""Maps the top-level folders into the one installed package."""

from setuptools import find_packages, setup

FOLDERS = {
    "onnxopt": "onnxopt",
    "onnxopt.passes": "passes",
    "onnxopt.custom_ops": "custom_ops",
    "onnxopt.cases": "cases",
}

setup(
    package_dir=FOLDERS,
    packages=[
        *FOLDERS,
        *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)),
    ],
)
