"""Requirements that a stack needs although its packages do not declare them."""

from collections.abc import Mapping
from functools import cache

import msgspec

from gpumatrix.files import read_data
from gpumatrix.model.verdict import Addition
from gpumatrix.verdicts.versions import satisfies


class ImplicitRequirement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    package: str
    versions: str
    add: str
    reason: str
    source: str
    for_users: bool = False  # the stacks that `check` suggests gain it too
    decides: bool = False  # the package fails without it, so `check` names it as an assumption


@cache
def _all() -> tuple[ImplicitRequirement, ...]:
    entries = read_data("implicit_requirements.toml")["requirement"]
    return msgspec.convert(entries, tuple[ImplicitRequirement, ...])


def implicit_requirements(versions: Mapping[str, str], *, for_users: bool = False) -> tuple[Addition, ...]:
    """What to add for these distributions and versions, each requirement once."""
    found: dict[str, Addition] = {}
    for entry in _all():
        version = versions.get(entry.package)
        if version and satisfies(version, entry.versions) and (entry.for_users or not for_users):
            found.setdefault(entry.add, Addition(entry.add, f"{entry.package} {version} {entry.reason}"))
    return tuple(found.values())


def deciding_requirements(versions: Mapping[str, str]) -> list[str]:
    """The implicit requirements that these distributions need in order to work at all."""
    deciding = []
    for entry in _all():
        if entry.decides and satisfies(versions.get(entry.package, ""), entry.versions):
            deciding.append(entry.add)
    return list(dict.fromkeys(deciding))
