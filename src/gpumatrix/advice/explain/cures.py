"""Loads the cures in `data/signatures/cures`: fixes that hold only where certain facts do."""

from functools import cache

import msgspec
from msgspec import Struct

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.phrases import squash
from gpumatrix.advice.explain.signatures import parse_phrase
from gpumatrix.files import DATA, read_data
from gpumatrix.model.stack import CPU, gpu_order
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
    if (cure.conda and not setup.conda) or (cure.container and not setup.container):
        return False
    if (cure.amd and not setup.amd) or (cure.framework and cure.framework != failure.framework):
        return False
    if (cure.not_torch and not failure.framework) or (cure.jetson and not setup.jetson):
        return False
    if (cure.wsl and not setup.wsl) or cure.in_application not in (None, failure.in_application):
        return False
    if not (setup.platform or "").startswith(cure.platform):
        return False
    if cure.gpus and (
        setup.gpu in (None, CPU) or not cure.gpus[0] <= gpu_order(str(setup.gpu)) <= cure.gpus[1]
    ):
        return False
    versions = {**setup.packages, "python": setup.python or ""}
    if any(within(versions.get(name, ""), specifier) for name, specifier in cure.not_installed.items()):
        return False
    return all(within(versions.get(name, ""), specifier) for name, specifier in cure.installed.items())


def _begins_in(phrases: tuple[str, ...], text: bytes, length: int) -> bool:
    for phrase in map(parse_phrase, phrases):
        # Looking for its first words is much faster than compiling a phrase that is not there.
        if phrase.may_be_in(text) and (match := phrase.regex.search(text)) and match.start() < length:
            return True
    return False
