"""The rules of the layout that the import contract cannot state."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import grimp

import forklab

FILES = list(Path(forklab.__file__).parent.rglob("*.py"))


def test_a_public_class_name_means_one_thing():
    classes = (node for file in FILES for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports for annotations and imports inside functions count too. A `CycleError` names the circle."""
    graph = grimp.build_graph("forklab", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "forklab.train.learner" in imports["forklab.train.stage"]  # It is imported only for annotations.
    TopologicalSorter(imports).prepare()


def test_every_import_names_a_module_that_exists():
    """mypy ignores a missing module, and an import for annotations never runs."""
    nodes = (node for file in FILES for node in ast.walk(ast.parse(file.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert [name for name in modules if name.startswith("forklab.") and not find_spec(name)] == []


def test_every_built_in_kind_loads_without_torch():
    code = (
        "import sys, forklab.plugin; from forklab.kinds import FAMILIES\n"
        "loaded = [family.load(name) for family in FAMILIES for name in family.built_in]\n"
        "assert loaded and not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scripts_import_only_names_that_exist():
    """No test runs the benchmarks, so a name that has moved would otherwise break them unseen."""
    root = Path(__file__).parents[1]
    scripts = [
        file for folder in ("benchmarks", "examples", "scripts") for file in (root / folder).rglob("*.py")
    ]
    imports = [
        (file.name, node.module, alias.name)
        for file in scripts
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "forklab"
        for alias in node.names
    ]
    assert ("run.py", "forklab.gpu_check.check", "check_device") in imports
    missing = [
        (file, module, name)
        for file, module, name in imports
        if not hasattr(import_module(module), name) and not find_spec(f"{module}.{name}")
    ]
    assert missing == []
