"""Which releases of a package have a Python name, from the tables in `data/python_names`.

A table is text. Its first line names the distribution and its releases. Each other line lists what one owner
holds: `module:`, `Class.` (members), `Class<` (bases) or `function(` (parameters). `name=3-7` is in the
releases with those indexes, and a bare name is in the same ones as the name before it. The empty name stands
for the owner itself.
"""

import lzma
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from gpumatrix.files import DATA
from gpumatrix.verdicts.versions import numbers

FOLDER = DATA / "python_names"
_SUFFIX = ".txt.xz"
_KEY = re.compile(r"(.*[:.<(])(\w*)")
_MAX_INHERITANCE = 6


class NameTable:
    """Sets of releases are bit masks, in which bit 0 is the oldest."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.distribution, *self.releases = text[: text.index("\n")].split()
        self.all = (1 << len(self.releases)) - 1
        self.first = 1
        self.newest = 1 << (len(self.releases) - 1)

    def _held_by(self, owner: str) -> dict[str, int]:
        start = self._text.find(f"\n{owner} ")
        if start < 0:
            return {}
        masks, mask = {}, 0
        for entry in self._text[start : self._text.index("\n", start + 1)].split()[1:]:
            name, _, spans = entry.partition("=")
            mask = _parse_spans(spans) if spans else mask
            masks[name] = mask
        return masks

    def _owners_of(self, name: str) -> Iterator[str]:
        for match in re.finditer(rf" {re.escape(name)}[ =\n]", self._text):
            start = self._text.rfind("\n", 0, match.start()) + 1
            yield self._text[start : self._text.index(" ", start)]

    def module(self, module: str) -> int:
        return self._held_by(f"{module}:").get("", 0)

    def name(self, module: str, name: str) -> int:
        return self._held_by(f"{module}:").get(name, 0) | self.module(f"{module}.{name}")

    def class_(self, name: str) -> int:
        return self._held_by(f"{name}.").get("", 0)

    def member(self, class_: str, name: str) -> int:
        """Inherited members count."""
        return self._inherited(class_, ".", name, _MAX_INHERITANCE)

    def parameter(self, function: str, name: str) -> int:
        """Also 0 for a parameter that never changed, since the tables leave those out."""
        class_, _, method = function.rpartition(".")
        if class_:
            return self._inherited(class_, f".{method}(", name, _MAX_INHERITANCE)
        return self._held_by(f"{function}(").get(name, 0)

    def added_parameters(self, function: str) -> dict[str, int]:
        """Those that the function gained and has kept."""
        parameters = self._held_by(f"{function}(")
        exists = parameters.pop("", 0)
        added = {}
        for name, releases in parameters.items():
            if releases & latest(exists) and not releases & oldest(exists):
                added[name] = releases
        return added

    def newest_names(self, owner: str) -> list[str]:
        return [name for name, releases in self._held_by(owner).items() if name and releases & self.newest]

    def newest_members(self, class_: str, depth: int = _MAX_INHERITANCE) -> list[str]:
        """Inherited members count."""
        names = self.newest_names(f"{class_}.")
        for base in self.newest_names(f"{class_}<") if depth else ():
            names += self.newest_members(base, depth - 1)
        return names

    def _inherited(self, class_: str, suffix: str, name: str, depth: int) -> int:
        mask = self._held_by(class_ + suffix).get(name, 0)
        for base, while_derived in self._held_by(f"{class_}<").items():
            if depth and base != class_:
                mask |= while_derived & self._inherited(base, suffix, name, depth - 1)
        return mask

    def methods_with(self, method: str, parameter: str) -> list[str]:
        """`Class.method` for each class whose method of that name gained or lost the parameter."""
        return [owner[:-1] for owner in self._owners_of(parameter) if owner.endswith(f".{method}(")]

    def modules_with(self, name: str, releases: int) -> list[str]:
        modules = [owner[:-1] for owner in self._owners_of(name) if owner.endswith(":")]
        return [module for module in modules if self.name(module, name) & releases]

    def bit_of(self, version: str) -> int:
        """The release that a version belongs to, or 0 if the table has not read it."""
        for index, release in enumerate(self.releases):
            if numbers(version)[: len(numbers(release))] == numbers(release):
                return 1 << index
        return 0

    def runs(self, mask: int) -> list[tuple[str | None, str | None]]:
        """For each unbroken run of releases, its first and the first after it. None is the table's end."""
        runs = []
        for first, last in _spans(mask):
            since = self.releases[first] if first else None
            until = self.releases[last + 1] if last + 1 < len(self.releases) else None
            runs.append((since, until))
        return runs


@cache
def tabled_packages() -> tuple[str, ...]:
    """By the names under which they are imported."""
    return tuple(sorted(path.name.removesuffix(_SUFFIX) for path in FOLDER.glob(f"*{_SUFFIX}")))


@cache
def load_table(package: str) -> NameTable | None:
    if package not in tabled_packages():
        return None
    return NameTable(lzma.decompress((FOLDER / f"{package}{_SUFFIX}").read_bytes()).decode())


def table_for_module(module: str) -> NameTable | None:
    return load_table(module.partition(".")[0])


def oldest(releases: int) -> int:
    """The mask of the oldest among them, or 0 if there is none."""
    return releases & -releases


def latest(releases: int) -> int:
    """The mask of the latest among them, or 0 if there is none."""
    return 1 << releases.bit_length() >> 1


def _spans(mask: int) -> list[tuple[int, int]]:
    return [(run.start(), run.end() - 1) for run in re.finditer("1+", f"{mask:b}"[::-1])]


def _parse_spans(text: str) -> int:
    mask = 0
    for span in text.split(","):
        first, last = map(int, span.split("-"))
        mask |= (1 << (last + 1)) - (1 << first)
    return mask


def format_table(distribution: str, releases: Sequence[str], masks: Mapping[str, int]) -> str:
    """`masks` is by owner and name, written as one word: `torch.amp:autocast`."""
    owners: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for key, mask in masks.items():
        parts = _KEY.fullmatch(key)
        if parts is None:
            continue
        owner, name = parts.groups()
        never_changed = owner.endswith("(") and name and mask == masks[owner]
        if not never_changed:
            owners[owner].append((mask, name))
    lines = [" ".join([distribution, *releases])]
    for owner, entries in sorted(owners.items()):
        if owner.endswith("(") and len(entries) == 1:
            continue
        words, previous = [owner], 0
        for mask, name in sorted(entries):
            spans = ",".join(f"{first}-{last}" for first, last in _spans(mask))
            words.append(name if name and mask == previous else f"{name}={spans}")
            previous = mask
        lines.append(" ".join(words))
    return "\n".join(lines) + "\n"
