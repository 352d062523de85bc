"""Which way to move a package, once the releases that have a missing name are known."""

import re
from typing import NamedTuple

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.python_names import NameTable, oldest, tabled_packages
from gpumatrix.advice.explain.remedies.conflicts.requirements import install
from gpumatrix.advice.explain.remedies.projects import go_back, upgrade
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS
from gpumatrix.advice.explain.text import as_sentence
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.versions import minor_release, numbers, within

_IMPORT_FAILED = re.compile(r"cannot import name '|No module named '")
_LAZY_IMPORT = re.compile(r"Failed to import [\w.]+\.(\w+) because")
_PRIVATE = re.compile(r"\._[^_]")
_MOVE_WITH_TORCH = (TORCH, "triton")
# Their commands are fitted to each other and to the Python elsewhere.
_INSTALLED_AS_A_SET = (*_MOVE_WITH_TORCH, *COMPANIONS, "jax")


class Lookup(NamedTuple):
    table: NameTable
    name: str  # as it is shown
    releases: int  # those that have it
    must_lack: bool = False  # the code fails with the releases that have it
    in_later_releases: str = ""  # what the code could use in its place
    may_be_pickled: bool = False  # it is a member of an object that people save whole


def move_to_release(found: Lookup, failure: Failure) -> Advice | None:
    table, package = found.table, found.table.distribution
    good = found.releases
    if found.must_lack:
        good = oldest(found.releases) - 1  # all the releases before it came
    asker = asker_of(failure)
    version = failure.installed(package)
    installed = table.bit_of(version)
    predates_table = bool(version) and numbers(version) < numbers(table.releases[0])
    if not good:
        return None
    # Nobody has the first release of a table by accident, so a name that only it lacks is no sign of age.
    is_everywhere = good | table.first == table.all and not (predates_table or installed == table.first)
    if is_everywhere or good & installed or (asker == package and _is_import(failure)):
        return _not_the_release(found, failure)

    since, until, back_in = _run_to_move_to(table, good)
    if predates_table and not found.must_lack:
        since = since or table.releases[0]
    message = _history(found, since, until, version)
    if back_in:
        message += f" {back_in} has the name again."
    releases = _specifier(table, since, until)

    if package == "triton" and asker == TORCH and TORCH in failure.setup.packages:
        return Advice(
            "Install the triton that your torch was released with: {triton}.", message, Cause.VERSION_CONFLICT
        )
    # A name that came and went is also missing from the releases before it came.
    if until and not (version and since and numbers(version) < numbers(since)):
        steps = _steps_back(found, releases, failure)
    else:
        steps = _steps_forward(package, releases, failure)
    if asker == TORCH and package == "triton":
        steps[1:] = [
            "torch works only with the triton that it was released with, so upgrading both together "
            "helps too."
        ]
    python = failure.setup.python or ""
    if since and not until and package not in _INSTALLED_AS_A_SET and within(python, "<3.10"):
        steps.append(f"If pip finds no such release, it needs a newer Python than {python}.")
    if found.may_be_pickled and since and not failure.frames:
        steps.append("If the object was loaded from a pickle, install the release that saved it instead.")
    return Advice(" ".join(steps), message, Cause.VERSION_CONFLICT)


def _history(found: Lookup, since: str | None, until: str | None, version: str) -> str:
    """When the name came or went, as far as that explains the installed version's error."""
    package = found.table.distribution
    if found.must_lack:
        return f"{package} {until} introduced {found.name}, and this code or checkpoint is older."
    # The tables date some names late, so the first release is given only to a user who has an earlier one.
    if until and since and version and numbers(version) < numbers(since):
        return f"{found.name} is in {package} from {since}, and gone from {until} on."
    if until:
        return f"{found.name} is gone from {package} {until} on."
    return f"{found.name} is in {package} from {since} on, so the installed release is probably older."


def _specifier(table: NameTable, since: str | None, until: str | None) -> str:
    if since and not until and table.distribution not in _MOVE_WITH_TORCH:
        # Code that needs a name of one major release was seldom written for the next.
        next_major = numbers(since)[0] + 1
        if numbers(table.releases[-1])[0] >= next_major:
            until = str(next_major)
    clauses = []
    if since:
        clauses.append(f">={since}")
    if until:
        clauses.append(f"<{until}")
    return ",".join(clauses)


def _steps_back(found: Lookup, releases: str, failure: Failure) -> list[str]:
    """The installed release is newer than the code."""
    package, asker = found.table.distribution, asker_of(failure)
    command = install(package, releases, failure)
    edit = found.in_later_releases
    # A private name is used by a library, which the user does not edit.
    is_editable = found.must_lack or (asker != TORCH and not _PRIVATE.search(found.name))
    upgrade_asker = upgrade(asker) if asker and asker != package else ""
    # One edited line, or one upgraded library, breaks less than an older torch does.
    if edit and is_editable and package in (TORCH, *COMPANIONS):
        steps = [f"Change the code: {edit}.", f"Or run {command}."]
        return [*steps, f"Or {upgrade_asker}."] if upgrade_asker else steps
    if package == TORCH and upgrade_asker:
        return [f"{as_sentence(upgrade_asker)}.", f"Or run {command}."]

    steps = [f"Run {command}." if package in _MOVE_WITH_TORCH else f"{go_back(package, command, failure)}."]
    if upgrade_asker:
        steps.append(f"Or {upgrade_asker}.")
    elif not edit:
        steps.append("Or update the code that uses it.")
    if edit and (asker != TORCH or package == TORCH):
        steps.append(f"Or change the code: {edit}.")
    if edit and not failure.frames:
        steps.append("If that code is a library's, upgrade the library.")
    if "transformers_modules" in failure.surroundings:
        steps.append("If transformers has this model itself, loading without trust_remote_code also does.")
    return steps


def _steps_forward(package: str, releases: str, failure: Failure) -> list[str]:
    """The installed release is older than the code."""
    asker = asker_of(failure)
    steps = [f"Run {install(package, releases, failure)}."]
    if package == "triton" and "<" not in releases:
        steps.append(
            f"Each torch pins its triton, so the lasting cure is a torch that brings triton{releases}."
        )
    if asker and asker != package:
        steps.append(
            f"If the application pins {package}, keep that, and go back to an older {asker} instead."
        )
    elif package not in failure.setup.packages:
        steps.append(f"If the application pins {package}, keep that, and downgrade the package that asks.")
    return steps


def _run_to_move_to(table: NameTable, releases: int) -> tuple[str | None, str | None, str | None]:
    """Where a name went and came back, the code was written before the gap. Also gives when it came back."""
    runs = table.runs(releases)
    back_in = runs.pop()[0] if len(runs) > 1 and runs[-1][1] is None else None

    def length(run: tuple[str | None, str | None]) -> int:
        since, until = run
        first = table.releases.index(since) if since else 0
        return (table.releases.index(until) if until else len(table.releases)) - first

    # Most code was written during the longest run. Of equal ones, the latest counts.
    return *max(reversed(runs), key=length), back_in


def _is_import(failure: Failure) -> bool:
    at_module_level = bool(failure.frames) and failure.frames[-1].function == "<module>"
    return at_module_level or bool(_IMPORT_FAILED.search(failure.line))


def asker_of(failure: Failure) -> str | None:
    """The installed package whose code uses the name."""
    lazy = _LAZY_IMPORT.search("\n".join(failure.before[-2:]))
    if lazy and lazy[1] in tabled_packages():
        # A module such as diffusers.loaders.peft fails in the package that it is named after.
        return distribution_of(lazy[1])
    package = failure.frames[-1].package if failure.frames else None
    return distribution_of(package) if package in failure.packages and package else None


def _not_the_release(found: Lookup, failure: Failure) -> Advice | None:
    if failure.cause is not Cause.VERSION_CONFLICT or found.must_lack:
        return None
    package = found.table.distribution
    version = failure.setup.packages.get(package)
    first = found.table.releases[oldest(found.releases).bit_length() - 1]
    # The installed release may be older than the table, unless the package fails on a name of its own.
    may_be_older = not version and asker_of(failure) != package and not found.name.endswith("._C")
    if may_be_older and package == TORCH and failure.setup.python:
        # A torch from before the table has no wheels for a later Python.
        may_be_older = within(failure.setup.python, "<3.9")
    if_older = f"If `pip show {package}` gives a release before {first}, upgrade it. " if may_be_older else ""
    if "attribute" in failure.line and found.table.module(found.name):
        return Advice(
            f"{if_older}{'Otherwise add' if if_older else 'Add'} `import {found.name}` before that line, "
            f"and if that import fails, reinstall {package}.",
            f"{found.name} is a module, which this {package} lacks or does not import by itself.",
        )
    # The table holds only the last patch of each release, and patches often restore a name.
    if version and package not in _INSTALLED_AS_A_SET and asker_of(failure) != package:
        series = minor_release(version)
        fix = (
            f'Run `pip install --force-reinstall --no-deps "{package}=={series}.*"`, and restart Python or '
            "the notebook. If it stays, look for a file of yours with the package's name."
        )
        if failure.setup.read_from:
            fix = f"If the environment has changed since the log, run the program again first. {fix}"
        return Advice(
            fix,
            f"The last patch of {package} {series} has {found.name}, so the installed one is an earlier "
            "patch, or damaged.",
        )
    older = f"it is older than {first}, or " if may_be_older else ""
    is_lazy = package in ("transformers", "diffusers")
    or_torchvision = ", and so does a torchvision that does not fit torch" if is_lazy else ""
    return Advice(
        f"{if_older}Restart Python or the notebook if {package} was changed while it ran. Otherwise "
        f"reinstall it: `pip uninstall -y {package}`, delete what is left of its folder, and install it "
        f"again. A file of yours with the package's name does the same{or_torchvision}.",
        f"{package} should have {found.name}, so {older}its files are from two releases or did not all load.",
    )
