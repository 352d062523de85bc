"""Loads the cures in `data/signatures/cures`: fixes that hold only where certain facts do."""

from functools import cache

import msgspec
from msgspec import Struct

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.phrases import squash
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.signatures import parse_phrase
from gpumatrix.files import DATA, read_data
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.versions import within


class Cure(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Every condition that is given must hold. Of a list, one item must."""

    signatures: tuple[str, ...] = ()
    says: tuple[str, ...] = ()  # phrases that begin in the matched line
    around: tuple[str, ...] = ()  # phrases in its traceback or the lines that follow
    unless: tuple[str, ...] = ()  # and none of these there
    platform: str = ""  # the beginning of its name
    framework: str = ""  # one of those that `Failure.framework` knows
    not_torch: bool = False  # needs any of them
    amd: bool = False
    jetson: bool = False
    wsl: bool = False
    in_application: bool | None = None  # whether the traceback must, or must not, end in the application
    conda: bool = False
    container: bool = False
    gpus: tuple[int, int] | None = None  # needs a GPU known to lie in this range
    installed: dict[str, str] = {}  # needs these distributions, or `python`, known to lie in these ranges
    not_installed: dict[str, str] = {}  # is dropped if one of these is known to lie in its range

    cause: Cause | None = None
    message: str = ""
    fix: str
    source: str = ""


@cache
def load_cures() -> dict[str, Cure]:
    cures = {}
    for path in sorted((DATA / "signatures" / "cures").glob("*.toml")):
        cures.update(msgspec.convert(read_data(f"signatures/cures/{path.name}"), dict[str, Cure]))
    return cures


def find_cure(signature: str, failure: Failure) -> Advice | None:
    """The first cure that fits."""
    message, line_length = squash(failure.message), len(squash(failure.line))
    surroundings = squash(failure.surroundings).replace(b"\n", b"")
    for cure in load_cures().values():
        if (cure.signatures and signature not in cure.signatures) or not _fits_setup(cure, failure):
            continue
        if cure.says and not _begins_in(cure.says, message, line_length):
            continue
        if cure.around and not _begins_in(cure.around, surroundings, len(surroundings)):
            continue
        if not _begins_in(cure.unless, surroundings, len(surroundings)):
            return Advice(cure.fix, cure.message, cure.cause)
    return None


def _fits_setup(cure: Cure, failure: Failure) -> bool:
    setup = failure.setup
    needs_and_facts = (
        (cure.conda, setup.conda),
        (cure.container, setup.container),
        (cure.amd, setup.amd),
        (cure.jetson, setup.jetson),
        (cure.wsl, setup.wsl),
        (cure.not_torch, failure.framework is not None),
    )
    for is_needed, holds in needs_and_facts:
        if is_needed and not holds:
            return False
    if cure.framework and cure.framework != failure.framework:
        return False
    if cure.in_application is not None and cure.in_application != failure.in_application:
        return False
    if not (setup.platform or "").startswith(cure.platform):
        return False
    if cure.gpus and (setup.capability is None or not cure.gpus[0] <= setup.capability <= cure.gpus[1]):
        return False
    return _fits_versions(cure, setup)


def _fits_versions(cure: Cure, setup: LoggedEnvironment) -> bool:
    versions = {**setup.packages, "python": setup.python or ""}
    if any(within(versions.get(name, ""), specifier) for name, specifier in cure.not_installed.items()):
        return False
    return all(within(versions.get(name, ""), specifier) for name, specifier in cure.installed.items())


def _begins_in(phrases: tuple[str, ...], text: bytes, length: int) -> bool:
    """Whether one of the phrases begins within the first `length` bytes of the text."""
    for phrase in map(parse_phrase, phrases):
        # Looking for its first words is much faster than compiling a phrase that is not there.
        if phrase.may_be_in(text) and (match := phrase.regex.search(text)) and match.start() < length:
            return True
    return False
