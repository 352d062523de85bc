"""Versions that a message asks for, and the command that installs them."""

import re
from itertools import permutations
from typing import NamedTuple

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.remedies.conflicts.jax import install_jax
from gpumatrix.advice.explain.remedies.conflicts.triton import FIRST_ON_WINDOWS
from gpumatrix.advice.explain.remedies.projects import FROM_THEIR_REPOSITORY, is_on_the_index, upgrade
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS, install_torch, made_for
from gpumatrix.advice.explain.specifiers import CLAUSE, is_specifier
from gpumatrix.advice.explain.text import as_sentence
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.requirements import required_torch
from gpumatrix.verdicts.versions import (
    installable,
    numbers,
    public,
    within,
)

_VERSION = r"v?(\d+(?:\.\d+){0,3})"
_NAME = r"[`'\"]?([A-Za-z][\w-]{1,40})[`'\"]?"
_SPECIFIED = re.compile(
    rf"{_NAME}(?:\[\w+\])?(?: version| to be| must be)*:? ?\(?({CLAUSE}(?:(?:, ?| and ){CLAUSE})*)"
)
_IN_WORDS = (
    (re.compile(rf"removed (?:in|from) {_NAME} (?:version )?{_VERSION}"), "<{}"),
    (re.compile(rf"{_NAME}(?: version)? {_VERSION} or (?:higher|newer|later|above|greater)"), ">={}"),
    (re.compile(rf"{_NAME}(?: version)?(?: to| must be| of)? at least (?:version )?{_VERSION}"), ">={}"),
    (re.compile(rf"(?:at least|upgrade to) {_NAME} (?:version )?{_VERSION}"), ">={}"),
    (re.compile(rf"{_NAME}(?: version)? {_VERSION} or (?:less|lower|older|earlier)"), "<={}"),
)
_RESOLVER = re.compile(
    r"conflicting dependencies|conflict is caused|ResolutionImpossible|No solution found|solving failed"
    r"|UnsatisfiableError"
)
_DEPENDS_ON = re.compile(
    rf"([\w.-]+)(?:\[[\w,-]+\])?[ =]+\(?(\d[\w.+]*)\)? depends on ([\w.-]+)(?: \()?"
    rf"({CLAUSE}(?:(?:,| and ){CLAUSE})?|(?<=\()\d[\d.]*(?=\)))"
)
_CONDA_NEEDS = re.compile(r"package ([\w-]+?)-(\d[\w.]*)-\S+ requires (.{1,80}?), but none of the providers")
_USER_PINNED = re.compile(r"The user requested (?:\(constraint\) )?([\w.-]+)==(\d[\w.+]*)")
_UPGRADE = re.compile(
    r"(?:[Pp]lease up(?:grade|date)(?: your| to)?|pip install (?:-U|--upgrade)) `?([A-Za-z][\w-]+)"
)
_ASKER = re.compile(r"\b([A-Za-z][\w.-]{1,40}) (\d[\w.+]* )?(?:requires|needs|has requirement) ")
_NAMES_ANY_PACKAGE = re.compile(r"is required for a normal|, but you(?:'ll)? have ")
_FOUND_VERSION = re.compile(
    r"\b(?:but|found|you have|got|yet in|current|using)\b(?: [\w-]+){0,3}:? `?[\w-]*==\S*|\w+==\S+ is used"
)


def install(package: str, releases: str, failure: Failure) -> str:
    """Words that complete "run ...". torch and its companions move together."""
    catalog = load_catalog()
    if package == TORCH:
        command = install_torch(failure, releases)
        return command if f"torch{releases}" in command else f"{command}, which gives torch{releases}"
    if package in COMPANIONS:
        torches = []
        for wheel in installable(catalog, package, None):
            if within(wheel.version, releases) and (torch := required_torch(wheel)):
                torches.append(public(torch))
        if torches:
            torch_releases = f">={torches[-1]}" + (f",<={torches[0]}" if "<" in releases else "")
            return f"{install_torch(failure, torch_releases)}, which gives {package}{releases}"
    if package in ("jax", "jaxlib"):
        return install_jax(failure, releases)
    if package == "mmcv":
        # The index has only its source, and mim finds the build for the installed torch.
        return f'`pip uninstall -y mmcv mmcv-full` and `mim install "mmcv{releases}"`'
    if package in FROM_THEIR_REPOSITORY:
        return f"the installation of {package}{releases} from {FROM_THEIR_REPOSITORY[package]} on GitHub"
    if package == "flash-attn":
        return f'`pip install --no-build-isolation "flash-attn{releases}"`'
    if package == "triton" and failure.on_windows:
        limit = re.search(r"(<=?|==)([\d.]*\d)", releases)
        if (
            limit
            and numbers(limit[2]) <= numbers(FIRST_ON_WINDOWS)
            and not within(FIRST_ON_WINDOWS, releases)
        ):
            return f"it under WSL 2 with triton{releases}, since triton-windows begins at {FIRST_ON_WINDOWS}"
        package = "triton-windows"
    # An early patch of a release may lack what its last one has, and without -U pip would keep it.
    return f'`pip install {"-U " if releases.startswith(">") else ""}"{package}{releases}"`'


def demanded_version(failure: Failure) -> Advice | None:
    """The requirement that a message states, such as "requires accelerate>=0.26"."""
    if _RESOLVER.search(failure.line):
        return _conflicting_pins(failure)
    demand = _demand(failure)
    if demand is None:
        asked = _UPGRADE.search(failure.message)
        package = distribution_of(asked[1].lower()) if asked else ""
        if package == TORCH or not is_on_the_index(package):
            return None
        return Advice(f"{as_sentence(upgrade(package))}.")
    package, releases = demand
    if package == "python":
        return Advice(f"Make the environment again with a Python{releases}.")
    fix = f"Run {install(package, releases, failure)}."
    named = _ASKER.search(failure.line)
    asker = distribution_of(named[1].lower()) if named else ""
    if not (named and (named[2] or is_on_the_index(asker))):
        asker = failure.package or ""
    torch = public(failure.installed(TORCH))
    if package == TORCH and asker and torch and (release := made_for(asker, torch)):
        fix += f" Or keep torch {torch}, and install {asker}=={release} from the index that torch came from."
    elif asker in (TORCH, *COMPANIONS) or (asker and releases.startswith("==")):
        fix += f" Or keep your {package}, and install a release of {asker} that accepts it."
    elif asker and asker != package and "<" in releases:
        fix += f" Or {upgrade(asker)}."
    elif asker and asker != package:
        fix += f" Or go back to an older {asker}, which asks for it."
    elif not asker and package in (TORCH, "tensorflow") and releases.startswith(">"):
        fix += f" Or keep your {package}, and go back to an older release of the package that asks."
    return Advice(fix)


class _Demand(NamedTuple):
    asker: str
    version: str
    package: str
    releases: str

    def __str__(self) -> str:
        return f"{self.asker} {self.version} needs {self.package}{self.releases}"


def _conflicting_pins(failure: Failure) -> Advice | None:
    """A resolver lists requirements that cannot all be met."""
    if conda := _CONDA_NEEDS.search(failure.surroundings):
        return Advice(
            f"{conda[1]} {conda[2]} needs {conda[3]}. Change your pin of that package, or add a channel that "
            f"has it. Or unpin {conda[1]}, in a new environment, so that conda can take a release that fits."
        )
    demands = []
    for asker, version, package, releases in _DEPENDS_ON.findall(failure.surroundings):
        releases = re.sub(r"^(?=\d)", "==", releases.replace(" and ", ",").rstrip(",.;"))
        if is_specifier(releases):
            demands.append(_Demand(asker, version, package, releases))
    # pip also lists the requirements that the user's pin meets.
    pinned = dict(_USER_PINNED.findall(failure.surroundings))
    for demand in demands:
        if demand.package in pinned and not within(pinned[demand.package], demand.releases):
            return _change_a_pin(demand, pinned[demand.package])
    for exact, other in permutations(demands, 2):
        is_clash = exact.package == other.package and exact.asker != other.asker
        if is_clash and exact.releases.startswith("==") and not within(exact.releases[2:], other.releases):
            return Advice(
                f"{exact}, and {other}, so no {exact.package} suits both. Unpin {exact.asker} and "
                f"{exact.package}, or else {other.asker}, so that the resolver can take releases that fit."
            )
    return _change_a_pin(demands[0], "") if demands else None


def _change_a_pin(demand: _Demand, pinned: str) -> Advice:
    other = f"unpin {demand.asker}, so that the resolver can take a release of it that fits"
    if demand.package == TORCH and pinned and (release := made_for(demand.asker, pinned)):
        other = f"keep torch {pinned} and pin {demand.asker}=={release}"
    return Advice(f"{demand}. Change your pin of {demand.package} to that, or remove it. Or {other}.")


def _demand(failure: Failure) -> tuple[str, str] | None:
    text = _FOUND_VERSION.sub("", failure.message)
    found = [(match.start(), match[1], match[2]) for match in _SPECIFIED.finditer(text)]
    for regex, form in _IN_WORDS:
        for match in regex.finditer(text):
            releases = form.format(match[2])
            if form == "<={}" and len(numbers(match[2])) == 2:  # "2.0 or less" admits 2.0.2.
                major, minor = numbers(match[2])
                releases = f"<{major}.{minor + 1}"
            found.append((match.start(), match[1], releases))
    for _, name, releases in sorted(found):
        package = distribution_of(name.lower())
        releases = releases.replace(" and ", ",").replace(" ", "").rstrip(".")
        is_package = package == "python" or is_on_the_index(package)
        if (is_package or _NAMES_ANY_PACKAGE.search(failure.line)) and is_specifier(releases):
            return package, releases
    return None
