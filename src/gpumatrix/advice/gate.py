"""`run --require`: which cells fall short, why, and what would get each stack through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement

from gpumatrix.advice.check import Answer, check_each
from gpumatrix.advice.check.pins import Pins
from gpumatrix.formatting import join_with_and
from gpumatrix.model.families import is_described
from gpumatrix.model.stack import CPU, Stack
from gpumatrix.model.table import Cell
from gpumatrix.model.target import Target
from gpumatrix.model.verdict import WORKING, Status
from gpumatrix.probes.registry import PROBES
from gpumatrix.report.grid import counted, fix_of, one_line, reason_of
from gpumatrix.report.markup import MARKS, cut_to_fit, escaped, table_row
from gpumatrix.verdicts.nvidia import is_nvidia
from gpumatrix.verdicts.query import Row, first_cell, package_versions, rows_of
from gpumatrix.verdicts.torch_builds import as_published, backend_of, with_build_label

_GOOD_ENOUGH = {Status.EXPECTED: WORKING, Status.PASS: (Status.PASS,)}
_MOST_SEARCHES = 20  # Each takes a good part of a second.


@dataclass(frozen=True)
class Shortfall:
    """The cells of one stack that fall short for one reason."""

    gpus: list[str]
    status: Status
    reason: str
    fix: str


@dataclass(frozen=True)
class Alternative:
    changes: list[str]  # the pins that differ from the stack's
    command: str

    @property
    def sentence(self) -> str:
        return f"Nearest that suits all its GPUs and drivers: {', '.join(self.changes)}"


@dataclass(frozen=True)
class HeldStack:
    id: str
    shortfalls: list[Shortfall]
    alternative: Alternative | None


@dataclass(frozen=True)
class Gate:
    required: Status
    cell_count: int
    held: list[HeldStack]

    @property
    def is_passed(self) -> bool:
        return not self.held


def apply_gate(required: Status, cells: Sequence[Cell], stacks: Mapping[str, Stack]) -> Gate:
    counting = [cell for cell in cells if cell.status is not Status.EXCLUDED]
    held: list[HeldStack] = []
    for row in rows_of(counting):
        stack = stacks[first_cell(row).stack]
        short = [cell for cell in row.values() if cell.status not in _GOOD_ENOUGH[required]]
        if not short:
            continue
        alternative = None
        if len(held) < _MOST_SEARCHES and any(cell.status is Status.INCOMPATIBLE for cell in short):
            alternative = _alternative(stack, row)
        held.append(HeldStack(stack.id, _shortfalls(short), alternative))
    return Gate(required, len(counting), held)


def _shortfalls(cells: Sequence[Cell]) -> list[Shortfall]:
    gpus_by_cause: dict[tuple[Status, str, str], list[str]] = {}
    for cell in cells:
        cause = cell.status, reason_of(cell), fix_of(cell) or _next_step(cell)
        gpus_by_cause.setdefault(cause, []).append(cell.gpu)
    return [Shortfall(gpus, *cause) for cause, gpus in gpus_by_cause.items()]


def _next_step(cell: Cell) -> str:
    """What to do where no finding has a fix."""
    if cell.status is Status.EXPECTED:
        return "run the matrix to its end on such a machine, or list one in runners.yaml"
    if cell.status is Status.ERROR:
        return "this says nothing about the stack; remove the cause, and run again"
    if cell.status is not Status.UNKNOWN:
        return ""
    own = []
    for name, probe in cell.probes.items():
        if name not in PROBES and probe.required and probe.status is Status.UNKNOWN:
            own.append(name)
    if own and not any(finding.is_open_question for finding in cell.findings):
        return f'only a run settles {join_with_and(own)}; to gate without one, give it "required: false"'
    if cell.dockerfile is None:
        return "its wheels may not have been read; run with --until render or later"
    return 'run its probes on such a machine, or "exclude" the cell with a reason'


def _requirements(stack: Stack, cell: Cell) -> list[str]:
    """The releases that the stack declares, in the versions that it came to."""
    versions = package_versions(cell)
    backend = backend_of(stack.cuda) if stack.cuda and cell.lock is None else None
    requirements = []
    for name in stack.packages:
        if name in stack.sources:
            continue
        wanted = f"{name}[{','.join(stack.extras[name])}]" if name in stack.extras else name
        if name in versions:
            requirements.append(f"{wanted}=={with_build_label(name, versions[name], backend)}")
        else:
            requirements.append(wanted + stack.ranges.get(name, ""))
    return requirements


def _check_on_the_fleet(requirements: Sequence[str], stack: Stack, row: Row) -> list[Answer]:
    questions = []
    for cell in [cell for cell in row.values() if cell.gpu != CPU] or row.values():
        reader = Pins(stack.python, cell.platform)
        reader.add_arguments(requirements)
        for driver in cell.fleet_drivers or (None,):
            questions.append(reader.question(Target(cell.gpu, driver, cell.platform)))
    return check_each(questions, None)


def _alternative(stack: Stack, row: Row) -> Alternative | None:
    """A cell's own fix knows one gpu. This asks `check` for one change that suits the stack's whole row."""
    requirements = _requirements(stack, first_cell(row))
    if any(map(is_described, stack.sources)) or not requirements:
        return None  # The catalog knows releases only.
    suggestion = _check_on_the_fleet(requirements, stack, row)[0].suggestion
    if suggestion is None:
        return None
    # As a last resort `check` gives up the driver or the Python, and the gate would hold such a stack too.
    if any(
        answer.status is not Status.EXPECTED for answer in _check_on_the_fleet(suggestion.pins, stack, row)
    ):
        return None
    changes = []
    platform = first_cell(row).platform
    published = [as_published(pin, platform) for pin in requirements]
    for pin in suggestion.pins:
        is_new = pin not in published
        if is_new and not is_nvidia(Requirement(pin).name):  # The lock adds NVIDIA's.
            changes.append(pin)
    kept = {Requirement(pin).name for pin in suggestion.pins}
    changes += [f"no {name}" for name in suggestion.remove if name not in kept]
    return Alternative(changes, suggestion.command) if changes else None


def _headline(gate: Gate) -> str:
    if not gate.cell_count:
        return "Gate passed, but no cell was selected."
    cells = counted(gate.cell_count, "cell")
    if gate.is_passed:
        return f"Gate passed: {cells}, and none falls short of {gate.required}."
    short = 0
    for stack in gate.held:
        short += sum(len(shortfall.gpus) for shortfall in stack.shortfalls)
    return f"Gate failed: {short:,} of {cells} {'falls' if short == 1 else 'fall'} short of {gate.required}."


def gate_text(gate: Gate) -> str:
    lines = [_headline(gate)]
    for stack in gate.held:
        lines += ["", one_line(stack.id)]
        for shortfall in stack.shortfalls:
            lines.append(f"  {shortfall.status} on {', '.join(shortfall.gpus)}: {shortfall.reason}")
            if shortfall.fix:
                lines.append(f"    Fix: {shortfall.fix}")
        if stack.alternative:
            lines += [f"  {stack.alternative.sentence}", f"    {stack.alternative.command}"]
    return "\n".join(lines)


def gate_markdown(gate: Gate) -> str:
    lines = [f"## {_headline(gate)}"]
    for stack in gate.held:
        lines += ["", f"### {escaped(stack.id)}", "", "| gpu | Status | Why | Fix |", "|---|---|---|---|"]
        for shortfall in stack.shortfalls:
            status = f"{MARKS[shortfall.status]}&nbsp;{shortfall.status}"
            gpus = ", ".join(shortfall.gpus)
            lines.append(table_row([gpus, status, escaped(shortfall.reason), escaped(shortfall.fix)]))
        if stack.alternative:
            lines += ["", escaped(stack.alternative.sentence), "", f"    {stack.alternative.command}"]
    return cut_to_fit("\n".join(lines), "The job's log has it all.")
