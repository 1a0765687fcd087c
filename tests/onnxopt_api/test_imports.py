"""Imports run one way, and a process pays only for what it uses."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = {"onnxopt": "onnxopt", "passes": "onnxopt.passes", "custom_ops": "onnxopt.custom_ops"}

# A module is in the layer that has the longest prefix of its name.
MEMBERS = {
    "base": "errors progress protos records",
    "files": "atomic external_data graph_index model_checks model_files",
    "definitions": "custom_ops.epilogue custom_ops.ops custom_ops.plan custom_ops.sizes "
    "custom_ops.tensor",
    "passes": "passes",
    "lowering": "custom_ops",
    "api": "",
    "cli": "cli __main__",
}
MAY_IMPORT = {
    "base": set(),
    "files": {"base", "definitions"},
    "definitions": {"base"},
    "passes": {"base", "files", "definitions"},
    "lowering": {"base", "definitions"},
    "api": {"base", "files", "definitions", "passes", "lowering"},
    "cli": {"base", "files", "definitions", "lowering", "api"},
}


def layer(module):
    matches = [
        (len(prefix), name)
        for name, prefixes in MEMBERS.items()
        for prefix in prefixes.split()
        if f"{module}.".startswith(f"onnxopt.{prefix}.")
    ]
    return max(matches, default=(0, "api"))[1]


@pytest.fixture(scope="module")
def imports():
    """For each module of ours, the others that it imports, inside functions too."""
    files = {
        ".".join([package, *path.relative_to(ROOT / folder).parts])[:-3]: path
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    del files["onnxopt"]  # it only names the public interface

    def imported(path):
        statements = ast.parse(path.read_text()).body
        running = [s for s in statements if not ast.unparse(s).startswith("if TYPE_CHECKING")]
        for node in (node for statement in running for node in ast.walk(statement)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in names)

    return {name: files.keys() & set(imported(path)) for name, path in files.items()}


def test_each_layer_imports_only_those_below_it(imports):
    edges = [(module, other) for module in imports for other in imports[module]]
    assert ("onnxopt.analysis", "onnxopt.passes.fuse") in edges
    assert [(a, b) for a, b in edges if layer(b) not in {layer(a), *MAY_IMPORT[layer(a)]}] == []


def test_no_modules_import_each_other(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_callers_process_never_loads_triton_or_torch():
    script = """
import sys

def refuse(*names):
    assert not (loaded := sys.modules.keys() & names), loaded

import onnxopt
refuse("numpy", "onnx", "onnxruntime", "triton", "torch")
onnxopt.session
refuse("onnx_ir", "onnxscript", "rich", "typer", "triton", "torch")
from onnxopt import *
import onnxopt.cli
from onnxopt.demo import demo_model
optimize(demo_model(), arch=())
refuse("triton", "torch")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
