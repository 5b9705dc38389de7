"""A package imports only those that come before it, and no test imports another."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.support.processes import ROOT

PURE = ("memory", "settings", "dialects", "providers", "learning", "align", "lineage", "doctor")
PURE += ("warmth", "tenants", "ledger", "notices", "config")
ORDER = (*PURE, "store", "telemetry", "transport", "state", "upstream", "probe", "jobs", "proxy")
ORDER += ("auth", "api", "page", "service", "tap", "emulator", "cli")
IO = ("twisted", "treq", "sqlite3", "psycopg", "prometheus_client", "click", "rich")


def imported_by(path):
    """Even inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_in(folder):
    paths = (ROOT / folder).rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


MODULES = modules_in("permafrost")


def test_every_package_has_its_place():
    assert {name.split(".")[1] for name in MODULES} == {"__init__", *ORDER}


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_those_before_it(package):
    later = [f"permafrost.{name}." for name in ORDER[ORDER.index(package) + 1 :]]
    banned = IO if package in PURE else IO[:2] if package == "store" else ()
    wrong = [
        (module, name)
        for module, path in MODULES.items()
        if module.split(".")[1] == package
        for name in imported_by(path)
        if f"{name}.".startswith((*later, *(f"{library}." for library in banned)))
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {module: set(map(module_of, imported_by(path))) for module, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) > set(MODULES)


def test_no_library_of_a_pure_module_brings_twisted_in():
    pure = [m for m in MODULES if m.split(".")[1] in PURE and not m.endswith("__init__")]
    check = f"import sys, {', '.join(pure)}; sys.exit('twisted' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_no_file_imports_a_test():
    importers = modules_in("tests") | modules_in("benchmarks")
    imports = [(m, name) for m, path in importers.items() for name in imported_by(path)]
    assert [pair for pair in imports if pair[1].startswith("tests.") and ".test_" in pair[1]] == []
