"""Imports point one way, as docs/architecture.md lists the packages."""

import ast

import pytest
from toys import ROOT

_ORDER = """version support core backends data models attacks audit training bench views reports
    export ui cli api"""
LOWEST_FIRST = _ORDER.split()
PACKAGE = ROOT / "dawa_core"


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("dawa_core."):
            yield node.module.split(".")[1]


@pytest.mark.parametrize("part", sorted({path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"}))
def test_no_import_points_up(part):
    files = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    imported = {name for file in files for name in imported_by(file)}
    assert {
        name for name in imported if LOWEST_FIRST.index(name) > LOWEST_FIRST.index(part)
    } == set()
