"""The shape of the source. `make lint` checks the order of its layers."""

import ast
import graphlib
import operator
import re
from pathlib import Path
from types import SimpleNamespace

import grimp

import slotgraph as sg

ROOT = Path(__file__).parents[1]
SOURCE = ("slotgraph", "graph", "executor", "models", "benchmarks", "examples")


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("slotgraph", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # The package's own names are imported on first use, from its stub.
    stub = ast.parse((ROOT / "slotgraph/__init__.pyi").read_text())
    for node in (node for node in stub.body if isinstance(node, ast.ImportFrom)):
        modules = [node.module] if node.module else [alias.name for alias in node.names]
        imports["slotgraph"] |= {f"slotgraph.{module}" for module in modules}
    # Models use those names as any user does. They too are imported on first use, so nothing waits in a
    # circle.
    imports = {name: own - {"slotgraph"} if ".models" in name else own for name, own in imports.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("slotgraph.graph.ir") < order.index("slotgraph.executor.scope")


def test_few_files_lie_loose_in_the_executor():
    assert len(list((ROOT / "executor").glob("*.py"))) <= 3


def test_every_class_has_a_docstring():
    files = [file for folder in SOURCE for file in (ROOT / folder).rglob("*.py")]
    classes = [
        (file, node)
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ClassDef)
    ]
    assert classes
    assert [
        f"{file.relative_to(ROOT)}: {node.name}" for file, node in classes if not ast.get_docstring(node)
    ] == []


def test_the_models_use_public_names_only():
    """Beside their own files. Of the names that users get, the bundled ones take only `sg.models`' own."""
    files = list((ROOT / "models").rglob("*.py"))
    assert len(files) > 15
    for file in files:
        bundled = file.parent.name != "models"
        own = (
            ("ctr", "retrieval", "simnet", "options", "defaults")
            if bundled
            else ("embedding", "heads", "inputs", "options")
        )
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                assert all(each.name == "slotgraph" or "slotgraph" not in each.name for each in node.names), (
                    file
                )
            elif isinstance(node, ast.ImportFrom) and node.module == "slotgraph.models":
                assert {each.name for each in node.names} <= set(sg.models.__all__), file
            elif isinstance(node, ast.ImportFrom) and (node.level or "slotgraph" in node.module):
                assert node.module.startswith(tuple(f"slotgraph.models.{each}" for each in own)), file
            elif isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_") or node.attr.endswith("__"), file
                if re.fullmatch(r"sg(\.\w+)?", owner := ast.unparse(node.value)):
                    assert node.attr in operator.attrgetter(owner)(SimpleNamespace(sg=sg)).__all__, file


def test_no_folder_of_source_is_a_heap():
    folders = [each for top in SOURCE for each in [ROOT / top, *(ROOT / top).rglob("*")] if each.is_dir()]
    sizes = {each: sum(file.suffix in (".py", ".h", ".cc") for file in each.iterdir()) for each in folders}
    assert {folder: size for folder, size in sizes.items() if size > 24} == {}
