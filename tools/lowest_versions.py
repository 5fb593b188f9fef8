"""Pins each package that users need, to build or to run, at the floor that pyproject.toml gives it.

Usage: python tools/lowest_versions.py > lowest.txt
"""

import sys
import tomllib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

DEVELOPERS_EXTRAS = ("test", "lint")


def pins(pyproject: dict[str, Any]) -> list[str]:
    project = pyproject["project"]
    lines = [*pyproject["build-system"]["requires"], *project["dependencies"]]
    for extra, needs in project["optional-dependencies"].items():
        if extra not in DEVELOPERS_EXTRAS:
            lines += needs
    floors: dict[str, list[Version]] = {}
    for need in map(Requirement, lines):
        if need.name == project["name"] or (need.marker and not need.marker.evaluate()):
            continue
        bounds = [each.version for each in need.specifier if each.operator in (">=", "==", "~=")]
        if not bounds:
            sys.exit(f"pyproject.toml allows any {need.name}; give it a floor with >=")
        floors.setdefault(need.name, []).extend(map(Version, bounds))
    return [f"{name}=={max(versions)}" for name, versions in sorted(floors.items())]


if __name__ == "__main__":
    with (Path(__file__).parent.parent / "pyproject.toml").open("rb") as file:
        print(*pins(tomllib.load(file)), sep="\n")
