"""The dependency order of the Python modules and of the C++ layers."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXTENSION_SOURCES = {"unisono._core": "bindings/python"}


def find_imported_names(source, package):
    """Yields the absolute name of everything that `source` imports, at any nesting level."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def get_name_prefixes(name):
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def build_import_graph(root):
    """Maps each module of the package to the modules of the package that it imports."""
    imported_names = {}
    for path in (root / "python" / "unisono").rglob("*.py"):
        package = ".".join(path.parent.relative_to(root / "python").parts)
        module = package if path.stem == "__init__" else f"{package}.{path.stem}"
        imported_names[module] = list(find_imported_names(path.read_bytes(), package))
    for module, directory in EXTENSION_SOURCES.items():
        text = "".join(path.read_text("utf-8") for path in (root / directory).rglob("*pp"))
        names = re.findall(r'\bimport_?\(\s*"([\w.]+)"', text)
        imported_names.setdefault(module, []).extend(name for name in names if name != module)

    graph = {module: set() for module in imported_names}
    for module, names in imported_names.items():
        for name in names:
            modules = [prefix for prefix in get_name_prefixes(name) if prefix in graph]
            # An import also runs the target's parent packages, unless they contain the importer.
            graph[module] |= {*modules[-1:], *set(modules) - set(get_name_prefixes(module))}
    return graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def test_the_python_package_has_no_import_cycle():
    graph = build_import_graph(ROOT)
    assert "unisono.torch._factory" in graph["unisono._hooks"]
    assert "unisono.errors" in graph["unisono._core"]
    assert find_cycle(graph) is None


@pytest.mark.parametrize(
    ("path", "source", "expected_module"),
    [
        ("python/unisono/low.py", "def load():\n    from unisono import high", "unisono.low"),
        ("python/unisono/low.py", "from .high import name", "unisono.low"),
        ("python/unisono/inner/__init__.py", "import unisono.high", "unisono.inner"),
        ("bindings/python/module.cpp", 'module_::import("unisono.high");', "unisono._core"),
    ],
)
def test_an_import_cycle_is_detected(tmp_path, path, source, expected_module):
    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    for name in ("__init__", "low", "inner/__init__", "inner/leaf"):
        write_file(f"python/unisono/{name}.py", "")
    write_file("python/unisono/high.py", "import unisono.low, unisono.inner.leaf, unisono._core")
    assert find_cycle(build_import_graph(tmp_path)) is None
    write_file(path, source)
    assert find_cycle(build_import_graph(tmp_path)) == {"unisono.high", expected_module}


def read_layer_dependencies():
    """Maps each layer to itself and the layers that it declares with USES, transitively."""
    text = (ROOT / "src" / "CMakeLists.txt").read_text("utf-8")
    dependencies = {}
    for directory, arguments in re.findall(r"(?m)^\s*unisono_add_layer\(([\w/]+)([^)]*)\)", text):
        uses = re.search(r"\bUSES\s([a-z0-9_\s]*)", arguments)
        layer = Path(directory).name
        # A layer that uses one declared after it raises KeyError.
        inherited = (dependencies[name] for name in (uses[1].split() if uses else []))
        dependencies[layer] = {layer}.union(*inherited)
    return dependencies


def read_symbols(build_directory, layer, nm_option):
    """Returns the demangled names of the project's external symbols in the objects of `layer`."""
    objects = list((build_directory / f"src/CMakeFiles/unisono_{layer}.dir").rglob("*.o"))
    assert objects, f"{build_directory} has no object files for the layer {layer}"
    command = ["nm", "--demangle", "--extern-only", "--just-symbols", nm_option, *objects]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {name for name in output.splitlines() if "unisono" in name}


def find_layer_violations(build_directory, dependencies):
    defined = {
        layer: read_symbols(build_directory, layer, "--defined-only") for layer in dependencies
    }
    violations = []
    for layer, allowed_layers in dependencies.items():
        undefined = read_symbols(build_directory, layer, "--undefined-only")
        for symbol in sorted(undefined.difference(*(defined[name] for name in allowed_layers))):
            owners = [name for name in defined if symbol in defined[name]]
            violations.append(f"{layer} uses {symbol}, defined in {owners}")
    return violations


@pytest.fixture
def build_directory():
    if sys.platform != "linux" or not os.environ.get("UNISONO_TESTS_BUILD"):
        pytest.skip("requires Linux, and a build directory in UNISONO_TESTS_BUILD")
    return Path(os.environ["UNISONO_TESTS_BUILD"])


def test_each_layer_links_only_against_the_layers_that_it_declares(build_directory):
    violations = find_layer_violations(build_directory, read_layer_dependencies())
    assert not violations, "\n".join(violations)


def test_a_link_against_an_undeclared_layer_is_detected(build_directory):
    dependencies = read_layer_dependencies()
    dependencies["store"].remove("net")
    violations = find_layer_violations(build_directory, dependencies)
    assert any(re.fullmatch(r"store uses .*, defined in \['net'\]", line) for line in violations)
