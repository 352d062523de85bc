"""`results/index.html`: one file with its style, script and table, so that it also opens from a disk.

The answers about other stacks are in `results/answers/`, from where the page loads them as scripts.
"""

import base64
import hashlib
from pathlib import Path
from string import Template

import msgspec

from gpumatrix.catalog.store import load_catalog
from gpumatrix.gpus import DECORATION, comes_with_arm, describe, known_gpus, spellings
from gpumatrix.model.families import TORCH, all_families, family_of
from gpumatrix.model.records import LAUNCHERS
from gpumatrix.model.stack import CPU
from gpumatrix.model.table import Cell, Table
from gpumatrix.model.verdict import DRIVER_BRANCH_WIDTH
from gpumatrix.report.grid import MEANINGS, grid_of
from gpumatrix.report.pool import Pool
from gpumatrix.report.surroundings import Surroundings
from gpumatrix.verdicts.torch_builds import predates_torch_index

_PAGE = Path(__file__).parent / "page"
_STYLES = ("page.css", "marks.css", "answer.css", "grid.css", "details.css")
# They share one scope, and each uses only those before it.
_SCRIPTS = (
    "data.js",
    "versions.js",
    "question.js",
    "rows.js",
    "lookup.js",
    "elements.js",
    "commands.js",
    "details.js",
    "runs.js",
    "choices.js",
    "answer.js",
    "grid.js",
    "main.js",
)


def site_html(table: Table, surroundings: Surroundings) -> str:
    style = "".join(map(_asset, _STYLES))
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    return Template(_asset("index.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # With no `<` in it, no text can end the element that holds the data.
        data=msgspec.json.encode(_data(table, surroundings)).decode().replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _data(table: Table, surroundings: Surroundings) -> dict[str, object]:
    grid = grid_of(table)
    pool = Pool()
    rows = []
    for row in grid.rows:
        cells = []
        for cell in row.cells.values():
            cells.append([pool.index(value) for value in msgspec.structs.astuple(cell)])
        rows.append(cells)
    kinds = {}
    for gpu in (CPU, *known_gpus(), *grid.gpus):
        if gpu not in kinds:
            kind = describe(gpu)
            products = {product: spellings(product) for product in kind.products}
            names = (gpu, *products) if gpu in known_gpus() else ()
            on_arm = [name for name in names if comes_with_arm(name)]
            kinds[gpu] = {"generation": kind.generation, "products": products, "onArm": on_arm}
    return {
        "surroundings": pool.index(surroundings),
        "packages": _packages(),
        "launchers": LAUNCHERS,
        "meanings": MEANINGS,
        "driverBranchWidth": DRIVER_BRANCH_WIDTH,
        "decoration": DECORATION.pattern,
        "kinds": kinds,
        "gpus": grid.gpus,
        "fields": Cell.__struct_fields__,
        "pool": pool.values,
        "rows": rows,
    }


def _packages() -> dict[str, dict[str, object]]:
    """The distributions that a visitor may name."""
    packages: dict[str, dict[str, object]] = {}
    for family in all_families():
        for name in (family.name, *family.distributions):
            own = family_of(name)
            packages[name] = {
                "bringsTorch": own.brings_torch,
                # torch finds NVIDIA's wheels by itself, and so loads them for its extensions too.
                "needsLibraryPath": own.has_kernels and not own.brings_torch and name != TORCH,
                "onlyOnPypi": _only_on_pypi(name),
            }
    return packages


def _only_on_pypi(name: str) -> list[str]:
    """The pins that PyTorch's index lacks. The page offers no release that is not in the catalog."""
    releases = load_catalog().versions(name)
    return [f"{name}=={version}" for version in releases if predates_torch_index(name, version)]
