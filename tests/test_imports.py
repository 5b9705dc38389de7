"""Decisions know nothing of I/O."""

import ast
import subprocess
import sys

import pytest

from tests.processes import ROOT

PURE = ("align", "config", "dialects", "ledger", "lineage", "profiles", "tenants", "warmth")
IO = ("twisted", "treq", "sqlite3", "psycopg", "prometheus_client", "click", "rich")
# What each package must not name, even inside a function.
FORBIDDEN = dict.fromkeys(PURE, (*IO, "store", "web", "tap", "cli", "emulator", "probe")) | {
    "store": ("twisted", "treq", "web", "tap", "cli", "emulator", "probe"),
    "web": ("tap", "cli", "emulator", "probe"),
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_inwards(package):
    imports = [
        (path.name, name)
        for path in (ROOT / "permafrost" / package).glob("*.py")
        for name in imported_by(path)
    ]
    wrong = [
        (file, name)
        for file, name in imports
        if name.removeprefix("permafrost.").partition(".")[0] in FORBIDDEN[package]
    ]
    assert imports
    assert wrong == []


def test_no_library_of_a_pure_module_brings_twisted_in():
    paths = (path for package in PURE for path in (ROOT / "permafrost" / package).glob("[a-z]*.py"))
    modules = ", ".join(f"permafrost.{path.parent.name}.{path.stem}" for path in paths)
    check = f"import sys, {modules}; sys.exit('twisted' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0
