"""The stack that `check` suggests, and the command that installs it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from msgspec import structs
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from gpumatrix.advice.check import extras
from gpumatrix.advice.check.assess import Assessment, assess, common_pythons, is_known
from gpumatrix.advice.check.blessed import cells_that_ran, holds
from gpumatrix.advice.check.nearest import (
    NearestSearch,
    known_caps,
    loosened_pins,
    newest_working,
    relaxations,
)
from gpumatrix.advice.check.question import Question, Suggestion
from gpumatrix.advice.check.resolve import (
    caps_for_pins,
    exact_pin,
    is_chosen_last,
    pinned_by_others,
    specifier_of,
)
from gpumatrix.model.families import TORCH, family_of, gpu_build_of, is_described, on_torch_index
from gpumatrix.model.stack import AUTO, CPU
from gpumatrix.model.table import Cell, Table
from gpumatrix.model.verdict import ANY_DRIVER, DriverRange
from gpumatrix.verdicts.implicit_requirements import implicit_requirements
from gpumatrix.verdicts.torch_builds import as_published, predates_torch_index
from gpumatrix.verdicts.versions import (
    Releases,
    by_distance,
    local_label,
    minor_release,
    parsed,
    public,
    release_of,
    same_version,
    supports_python,
)


def nearest_stack(
    versions: Mapping[str, str], question: Question, catalog: Releases, table: Table | None
) -> Suggestion | None:
    """`versions` are those that were rejected, without the ones that merely came along."""
    # A suggestion comes from the default index or from PyTorch's, wherever the user's pins came from.
    question = structs.replace(question, addresses={}, other_indexes=(), from_the_installer=())
    wanted = _worth_choosing(versions, question, catalog)
    if question.target.gpu != CPU:
        question = _with_gpu_extras(wanted, question, catalog)
    for relaxed in relaxations(question):
        blessed = _blessed(table, relaxed)
        for packages, asked in _for_each_cuda(wanted, relaxed, catalog):
            if found := NearestSearch(packages, asked, catalog).nearest(blessed):
                return _suggestion(found, _to_remove(wanted, found), question, asked, catalog, blessed)
    return None


def _for_each_cuda(
    wanted: Mapping[str, str], question: Question, catalog: Releases
) -> Iterator[tuple[Mapping[str, str], Question]]:
    """The packages as they are, and then with one swapped for its sibling for another CUDA major."""
    yield wanted, question
    for name, version in wanted.items():
        family, asked = family_of(name), question.extras.get(name, ())
        if family.gpu_extras and name == family.name:
            others = tuple(extra for extra in asked if extra not in family.gpu_extras)
            for extra in family.gpu_extras:
                if extra not in asked:
                    yield wanted, structs.replace(question, extras=question.extras | {name: (*others, extra)})
        elif name in family.distributions and not family.gpu_extras:
            for sibling in family.distributions:
                if sibling not in wanted and catalog.versions(sibling):
                    swapped = {other: wanted[other] for other in wanted if other != name}
                    swapped[sibling] = by_distance(catalog.versions(sibling), version)[0]
                    yield swapped, structs.replace(question, extras=question.extras | {sibling: asked})


def _to_remove(wanted: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    remove = [name for name in wanted if name not in found]
    # Removing a CPU build deletes files of the GPU build too, which then has to be installed again.
    for name in list(remove):
        if (gpu_build := gpu_build_of(name)) and gpu_build in wanted:
            remove.append(gpu_build)
    return remove


def newest_stack(
    question: Question, catalog: Releases, table: Table | None
) -> tuple[dict[str, str], Suggestion] | None:
    for relaxed in relaxations(question):
        blessed = _blessed(table, relaxed)
        if versions := newest_working(relaxed, catalog, blessed):
            return versions, _suggestion(versions, [], question, relaxed, catalog, blessed)
    return None


def pins_to_install(
    versions: Mapping[str, str], found: Assessment, question: Question, catalog: Releases
) -> list[str]:
    """The pins of a stack that works as it was asked about, with the NVIDIA wheels that nothing brings."""
    wanted = _worth_choosing(versions, question, catalog)
    question = _with_gpu_extras(wanted, question, catalog)
    for name in found.libraries_to_add:
        wanted[name] = found.facts.versions[name]
    return [_pin(name, version, question, catalog) for name, version in wanted.items() if version != AUTO]


def _worth_choosing(versions: Mapping[str, str], question: Question, catalog: Releases) -> dict[str, str]:
    """The packages whose version is a choice. The others follow from these."""
    pinned = pinned_by_others(versions, question, catalog)
    wanted = {}
    for name, version in versions.items():
        family = family_of(name)
        has_releases = version != AUTO or catalog.versions(name)
        # The parts of jax follow jax itself.
        follows_its_family = family.parts and name != family.name and family.name in versions
        follows_a_pin = name in pinned and name not in question.pins and name != TORCH
        is_of_interest = is_described(name) or (is_known(name, catalog) and name in question.pins)
        if is_of_interest and has_releases and not (follows_its_family or follows_a_pin):
            wanted[name] = version
    return wanted


def _with_gpu_extras(wanted: Mapping[str, str], question: Question, catalog: Releases) -> Question:
    asked = dict(question.extras)
    for name, version in wanted.items():
        choices = family_of(name).gpu_extras
        if choices and name == family_of(name).name and not set(choices) & set(asked.get(name, ())):
            asked[name] = (*asked.get(name, ()), extras.gpu_extra(name, version, question, catalog))
    return structs.replace(question, extras=asked)


def _blessed(table: Table | None, question: Question) -> list[Cell]:
    return [cell for cell in cells_that_ran(table, question) if cell.blessed]


def _suggestion(
    versions: dict[str, str],
    remove: list[str],
    question: Question,
    relaxed: Question,
    catalog: Releases,
    blessed: list[Cell],
) -> Suggestion:
    """`relaxed` is the question without what had to be given up."""
    cell = next((cell for cell in blessed if holds(cell, versions)), None)
    on_each = [
        assess(versions, structs.replace(relaxed, target=target), catalog)
        for target in (relaxed.target, *relaxed.other_targets)
    ]
    found = max(on_each, key=lambda each: len(each.libraries_to_add))
    drivers = _shared_drivers(on_each)
    pythons = common_pythons(found.judged | versions, catalog) or ()
    versions = versions | _also_needed(versions, found, relaxed, catalog)
    for name in filter(is_chosen_last, versions):
        if wheel := release_of(catalog, name, versions[name]):
            pythons = tuple(python for python in pythons if supports_python(wheel, python)) or pythons
    pins = [_pin(name, version, relaxed, catalog) for name, version in versions.items() if version != AUTO]
    pins += _ranges(versions, found, relaxed, catalog)

    backend = local_label(versions.get(TORCH, ""))
    if not backend:
        # An installed `+cpu` build would satisfy the same pin without a label.
        remove = [*remove, *_other_builds(versions, question)]
    command = install_command(pins, remove, backend)

    driver, python = question.target.driver, question.python
    return Suggestion(
        tuple(pins),
        command,
        tuple(remove),
        pythons,
        drivers,
        needs_other_driver=driver is not None and not drivers.accepts(driver),
        needs_other_python=bool(python and pythons and minor_release(python) not in pythons),
        blessed=cell.stack if cell else None,
        image=cell.image if cell else None,
        assumes=tuple(dict.fromkeys(chain.from_iterable(each.assumptions for each in on_each))),
    )


def install_command(pins: Sequence[str], remove: Sequence[str], backend: str) -> str:
    """`backend` is a build on PyTorch's index, or "" for PyPI's."""
    uninstall, install = "pip uninstall -y", "pip install"
    from_pypi = []
    if backend:
        uninstall, install = "uv pip uninstall", f"uv pip install --torch-backend {backend}"
        # With --torch-backend, uv would look for these on PyTorch's index alone.
        from_pypi = [pin for pin in pins if predates_torch_index(*pin.partition("==")[::2])]
    steps = [[uninstall, *remove]] if remove else []
    steps.append([install, *(_quoted(pin) for pin in pins if pin not in from_pypi)])
    if from_pypi:
        steps.append(["uv pip install", *from_pypi])
    return " && ".join(" ".join(words) for words in steps)


def _shared_drivers(assessments: Sequence[Assessment]) -> DriverRange:
    """The drivers that suit every target or, where none does, the highest floor."""
    drivers = ANY_DRIVER
    for found in assessments:
        drivers &= found.evaluation.drivers
    return DriverRange(drivers.floor) if drivers.floor and drivers.too_new(drivers.floor) else drivers


def _quoted(pin: str) -> str:
    """Double quotes keep brackets and comparisons from the shell on every platform."""
    return f'"{pin}"' if any(character in pin for character in "[<>*!") else pin


def _ranges(
    versions: Mapping[str, str], found: Assessment, question: Question, catalog: Releases
) -> list[str]:
    """Requirements on packages that the catalog lacks: the user's pins that must give way, and known caps."""
    ranges = loosened_pins(found.judged | dict(versions), question, catalog)
    for name, cap in caps_for_pins(found.judged | dict(versions), question).items():
        ranges.setdefault(name, str((specifier_of(question.pins[name]) or SpecifierSet()) & cap))
    for addition in implicit_requirements(found.judged, for_users=True):
        requirement = Requirement(addition.requirement)
        is_exact = exact_pin(question.pins.get(requirement.name, ""))
        if not catalog.versions(requirement.name) and not is_exact:
            ranges.setdefault(requirement.name, str(requirement.specifier))
    return [name + specifier for name, specifier in ranges.items()]


def _pin(name: str, version: str, question: Question, catalog: Releases) -> str:
    kept = ",".join(extras.offered(name, version, question, catalog))
    if kept:
        return f"{name}[{kept}]=={parsed(version)}"
    return as_published(f"{name}=={parsed(version)}", question.target.platform)


def _other_builds(versions: Mapping[str, str], question: Question) -> Iterator[str]:
    """The packages of which the user has the suggested release, in a build from PyTorch's index."""
    for name in on_torch_index():
        own = exact_pin(question.pins.get(name, "")) or ""
        is_from_that_index = local_label(own) or question.backend
        if name in versions and is_from_that_index and same_version(public(own), versions[name]):
            yield name


def _also_needed(
    versions: Mapping[str, str], found: Assessment, question: Question, catalog: Releases
) -> dict[str, str]:
    """Wheels that nothing else brings or moves, and caps without which old releases do not work."""
    needed = {}
    for wheel in found.facts.wheels:
        # A part of jax that the user has pinned must move with jax.
        is_pinned_part = (
            wheel.name in question.pins and family_of(wheel.name).parts and wheel.name not in versions
        )
        if wheel.name in found.libraries_to_add or is_pinned_part:
            needed[wheel.name] = wheel.version
    return needed | known_caps(versions, question, catalog)
