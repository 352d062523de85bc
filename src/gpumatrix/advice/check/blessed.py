"""What a table of results adds to an answer: stacks that really ran on the GPU."""

from collections.abc import Iterator, Mapping

from gpumatrix.advice.check.question import Question
from gpumatrix.model.table import Cell, Table, was_settled_by_a_run
from gpumatrix.model.verdict import Cause, Finding, Severity
from gpumatrix.verdicts.query import StackQuery, driver_fits, package_versions
from gpumatrix.verdicts.versions import minor_release, same_version


def cells_that_ran(table: Table | None, question: Question) -> list[Cell]:
    """Those that were blessed or failed on this GPU, and fit the rest of the question."""
    if table is None:
        return []
    target = question.target
    python = {"python": f"=={minor_release(question.python)}"} if question.python else {}
    query = StackQuery((target.gpu,), pins=python)
    cells = []
    for cell in table.cells:
        is_here = (cell.gpu, cell.platform) == (target.gpu, target.platform)
        has_run = was_settled_by_a_run(cell.status, cell.blessed)
        if is_here and has_run and driver_fits(cell, target.driver) and not query.unmet_pins(cell):
            cells.append(cell)
    return cells


def holds(cell: Cell, versions: Mapping[str, str]) -> bool:
    """Whether the cell's stack has exactly these builds."""
    theirs = package_versions(cell)
    return bool(versions) and all(
        name in theirs and same_version(theirs[name], versions[name]) for name in versions
    )


def from_runs(cells: list[Cell], versions: Mapping[str, str]) -> Iterator[Finding]:
    """A run was of another environment than the user's, so it informs and does not decide."""
    same = [cell for cell in cells if holds(cell, versions)]
    if passed := next((cell for cell in same if cell.blessed), None):
        message = f"these versions passed on {passed.gpu} in the stack {passed.stack}"
        yield Finding(Cause.UNKNOWN, Severity.NOTE, message, passed.image or "")
    elif same:
        failed = same[0]
        causes = (finding.cause for finding in failed.findings if finding.cause is not Cause.UNKNOWN)
        message = f"the stack {failed.stack}, which holds these versions, failed on {failed.gpu}"
        yield Finding(next(causes, Cause.WRONG_RESULT), Severity.WARNING, message, failed.reason)
