"""The table that users read and script against: `results/table.json` and `plan --json`."""

from typing import Literal

from msgspec import Struct

from gpumatrix.model.records import Runtime
from gpumatrix.model.target import LINUX
from gpumatrix.model.verdict import DriverRange, Finding, Status


class ProbeResult(Struct, frozen=True, omit_defaults=True):
    status: Status
    required: bool = True
    reason: str = ""  # why it is excluded, or how little a pass shows
    flaky: bool = False
    predicted: Status | None = None  # only where a run contradicts the prediction
    numbers: dict[str, float] = {}
    tolerances: dict[str, float] = {}
    evidence: str | None = None  # path relative to `results/`
    date: str | None = None
    launcher: str | None = None  # what started that run
    emulated: bool = False  # that run was under emulation
    drivers: DriverRange | None = None  # only where this probe accepts fewer drivers than its cell


class Tested(Struct, frozen=True):
    """A GPU model and driver on which every required probe passed."""

    gpu_name: str
    driver: str


class Cell(Struct, frozen=True, kw_only=True):
    stack: str
    gpu: str
    pins: dict[str, str]
    status: Status
    reason: str = ""  # one line
    blessed: bool = False
    image: str | None = None  # `HOST/REPO@sha256:...` once published, also where it is only `expected`
    image_id: str | None = None  # the blessed build
    probes: dict[str, ProbeResult] = {}
    findings: tuple[Finding, ...] = ()
    drivers: DriverRange = DriverRange()  # predicted, for the required probes
    fleet_drivers: tuple[str, ...] = ()  # those that the matrix declares for this gpu
    tested: tuple[Tested, ...] = ()
    runtime: Runtime | None = None  # where its probes ran
    launchers: tuple[str, ...] = ()  # what started the runs that decide its status
    base: str | None = None  # the base that its image was really built on
    platform: str = LINUX
    lock: str | None = None  # paths relative to `results/`
    dockerfile: str | None = None
    torch_backend: str | None = None  # the lock also needs PyTorch's index for this, such as `cu126`
    sources: dict[str, str] = {}  # by pin name: how it differs from a plain release, in words

    @property
    def ran_emulated(self) -> bool:
        """Whether a run under emulation is among those that decide its status."""
        return any(probe.emulated and probe.launcher and probe.required for probe in self.probes.values())


def was_settled_by_a_run(status: Status, blessed: bool) -> bool:
    """Whether a cell failed or has a blessed image. Only these two fields need be decoded to tell."""
    return blessed or status is Status.FAIL


class Table(Struct, frozen=True):
    version: Literal[1]
    cells: tuple[Cell, ...]
