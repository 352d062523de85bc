"""What can be said about a stack on a gpu, and why."""

from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct


class Status(StrEnum):
    """Listed from worst to best; `excluded` stands outside that order."""

    FAIL = "fail"
    INCOMPATIBLE = "incompatible"
    ERROR = "error"
    UNKNOWN = "unknown"
    EXPECTED = "expected"
    PASS = "pass"
    EXCLUDED = "excluded"


WORKING = (Status.PASS, Status.EXPECTED)
_RANK = {status: rank for rank, status in enumerate(Status)}


def worst(statuses: Iterable[Status]) -> Status:
    """The worst status that counts, or `unknown` if none does."""
    counted = (status for status in statuses if status is not Status.EXCLUDED)
    return min(counted, key=_RANK.__getitem__, default=Status.UNKNOWN)


class Cause(StrEnum):
    ARCH_NOT_BUILT = "arch-not-built"
    ARCH_TOO_OLD = "arch-too-old"
    DRIVER_TOO_OLD = "driver-too-old"
    DRIVER_TOO_NEW = "driver-too-new"
    LIBRARY_MISSING = "library-missing"
    LIBRARY_MISMATCH = "library-mismatch"
    ABI_MISMATCH = "abi-mismatch"
    VERSION_CONFLICT = "version-conflict"
    TOOLCHAIN = "toolchain"
    CPU_BUILD = "cpu-build"
    GPU_NOT_VISIBLE = "gpu-not-visible"
    OUT_OF_MEMORY = "out-of-memory"
    WRONG_RESULT = "wrong-result"
    NO_SUCH_BUILD = "no-such-build"
    NOT_COMPATIBILITY = "not-compatibility"
    UNKNOWN = "unknown"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Finding(Struct, frozen=True):
    """One reason for a status."""

    cause: Cause
    severity: Severity
    message: str
    evidence: str = ""
    fix: str = ""
    probes: tuple[str, ...] = ()  # the probes that it bears on; empty means all

    @property
    def is_open_question(self) -> bool:
        """Whether it says that too little is known. A mere note never does."""
        return self.cause is Cause.UNKNOWN and self.severity is Severity.WARNING

    @property
    def is_ptx_note(self) -> bool:
        """Whether it says that a package runs only because the driver compiles its PTX."""
        return self.cause is Cause.ARCH_NOT_BUILT and self.severity is Severity.NOTE


class ComponentFinding(Struct, frozen=True, cache_hash=True):
    """A finding about parts of a stack. The probes that it bears on follow from what each probe needs.

    A component is a package family (`triton`), a feature of one (`triton/fp16-dot`), or its loading
    (`triton/import`). With no component, the finding is about the whole stack.
    """

    cause: Cause
    severity: Severity
    message: str
    evidence: str = ""
    fix: str = ""
    components: tuple[str, ...] = ()
    culprit: str = ""  # the distribution to replace, where only the catalog could say by which release

    def for_probes(self, probes: tuple[str, ...]) -> Finding:
        return Finding(self.cause, self.severity, self.message, self.evidence, self.fix, probes)


def by_severity(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors first, without repeats, and otherwise in the order given."""
    order = list(Severity)
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: order.index(finding.severity)))


# Windows counts on within a branch: R470 reached 475 and R580 582. The branches after those are 495 and 590.
DRIVER_BRANCH_WIDTH = 10


@lru_cache(maxsize=1024)
def driver_key(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))


def oldest_first(drivers: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(dict.fromkeys(drivers), key=driver_key))


def is_same_driver(named: str, exact: str) -> bool:
    """Whether `exact` is the driver that was named. A bare branch stands for any of its releases."""
    given = driver_key(named)
    return driver_key(exact)[: len(given)] == given


class DriverRange(Struct, frozen=True, omit_defaults=True):
    """Host drivers that are accepted. The ceiling is a whole branch: "470" admits 470.256.02."""

    floor: str | None = None
    ceiling: str | None = None
    # Branches below the floor that are accepted too, each given by its oldest accepted release.
    older_branches: tuple[str, ...] = ()

    def too_old(self, driver: str) -> bool:
        # A bare branch ("525") stands for its newest release.
        given = driver_key(driver)
        floor = next((each for each in self.older_branches if driver_key(each)[0] == given[0]), self.floor)
        return floor is not None and given < driver_key(floor)[: len(given)]

    def too_new(self, driver: str) -> bool:
        if self.ceiling is None:
            return False
        return driver_key(driver)[0] >= driver_key(self.ceiling)[0] + DRIVER_BRANCH_WIDTH

    def accepts(self, driver: str) -> bool:
        return not self.too_old(driver) and not self.too_new(driver)

    def __and__(self, other: "DriverRange") -> "DriverRange":
        return _intersection(self, other)

    def __str__(self) -> str:
        if self.older_branches:
            branches = ", ".join(f"R{driver_key(each)[0]}" for each in self.older_branches)
            return f"{DriverRange(self.floor, self.ceiling)}, or {branches}"
        if self.floor and self.ceiling:
            return f"{self.floor} to R{self.ceiling}"
        if self.ceiling:
            return f"up to R{self.ceiling}"
        return f"{self.floor} or newer" if self.floor else "any"


@lru_cache(maxsize=4096)
def _intersection(first: DriverRange, second: DriverRange) -> DriverRange:
    """It is cached because every probe of every cell intersects the same few ranges."""
    floors = [floor for floor in (first.floor, second.floor) if floor]
    ceilings = [ceiling for ceiling in (first.ceiling, second.ceiling) if ceiling]
    floor = max(floors, key=driver_key, default=None)
    ceiling = min(ceilings, key=driver_key, default=None)
    if not (floor and (first.older_branches or second.older_branches)):
        return DriverRange(floor, ceiling)
    # The oldest release of each branch that both accept is one that either of them names.
    oldest = {}
    for release in sorted({*floors, *first.older_branches, *second.older_branches}, key=driver_key):
        if first.accepts(release) and second.accepts(release):
            oldest[driver_key(release)[0]] = release
    *older, floor = oldest.values() or [floor]
    return DriverRange(floor, ceiling, tuple(older))


ANY_DRIVER = DriverRange()


class DriverLimit(Struct, frozen=True, cache_hash=True):
    """The drivers that some components accept."""

    drivers: DriverRange
    reason: str  # completes "because ..."
    components: tuple[str, ...]
    certain: bool = True  # False makes it only a warning, and no part of a cell's range
    leaves_it_open: bool = False  # the warning is an open question, and so does limit the range


class Assumption(Struct, frozen=True, cache_hash=True):
    """Something that a verdict takes for granted about a machine that nobody has seen."""

    condition: str  # completes "if ..."
    note: ComponentFinding  # why it matters


Constraint = ComponentFinding | DriverLimit | Assumption


class Verdict(Struct, frozen=True, omit_defaults=True):
    """Every built-in probe on one gpu, without running: each is `expected`, `incompatible` or `unknown`."""

    probes: dict[str, Status]
    findings: tuple[Finding, ...] = ()
    drivers: dict[str, DriverRange] = {}  # by probe


class Addition(Struct, frozen=True):
    """A requirement that the lock gains although nobody declared it."""

    requirement: str
    reason: str
