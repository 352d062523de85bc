"""What the runs in one cell add up to: an answer for each probe, and the build that passed them all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpumatrix.model.records import Build, Evidence, StageFailure
from gpumatrix.model.stack import CPU
from gpumatrix.model.table import Tested
from gpumatrix.model.verdict import Cause, DriverRange, Finding, Status, driver_key

Hardware = tuple[str | None, str | None]  # GPU model and driver


class Run(NamedTuple):
    path: str  # of its record, relative to `results/`
    record: Evidence


@dataclass(frozen=True)
class CellEvidence:
    """What has happened to one stack on one gpu, with its present recipe."""

    runs: Sequence[Run] = ()
    stage_failures: Sequence[StageFailure] = ()
    builds: Sequence[Build] = ()  # oldest first
    # What is wrong with the machine at hand. An error among these means that no run there can be trusted.
    machine: Sequence[Finding] = ()


@dataclass(frozen=True)
class AggregatedRuns:
    deciding: Run  # its status is the probe's
    flaky: bool
    passes: dict[str, dict[Hardware, Evidence]]  # by image id, where that build passed and never failed
    old_driver_failures: tuple[Evidence, ...]  # they do not count, since a newer driver passed


def latest(runs: Iterable[Run]) -> Run:
    # The path settles a tie in the same way on every machine.
    return max(runs, key=lambda run: (run.record.place_in_time, run.path))


def _hardware(record: Evidence) -> Hardware:
    return record.machine.gpu_name, record.machine.driver


def _with_status(runs: Iterable[Run], *statuses: Status) -> list[Run]:
    return [run for run in runs if run.record.status in statuses]


def _only_the_driver_was_old(failure: Evidence, runs: Iterable[Run], accepted: DriverRange) -> bool:
    """Whether a newer driver passed where this one failed, and nothing else explains the difference."""
    gpu_name, driver = _hardware(failure)
    if driver is None:
        return False
    causes = [finding.cause for finding in failure.findings]
    driver_is_blamed = accepted.too_old(driver) or Cause.DRIVER_TOO_OLD in causes
    for run in _with_status(runs, Status.PASS):
        other_gpu_name, other_driver = _hardware(run.record)
        is_newer = other_driver is not None and driver_key(other_driver) > driver_key(driver)
        if is_newer and (driver_is_blamed or other_gpu_name == gpu_name):
            return True
    return False


def _runs_of_deciding_builds(runs: Sequence[Run], builds: Sequence[Build]) -> list[list[Run]]:
    """For each GPU model and driver, the runs of each build that decides the recipe's status there."""
    by_hardware: dict[Hardware, list[Run]] = defaultdict(list)
    for run in runs:
        by_hardware[_hardware(run.record)].append(run)
    deciding = []
    for runs_there in by_hardware.values():
        image_ids = {latest(runs_there).record.image_id}
        # A runner's clock may be wrong, so the newest build counts even if another seems to have run later.
        ran_there = {run.record.image_id for run in runs_there}
        for build in reversed(builds):
            if build.image_id in ran_there:
                image_ids.add(build.image_id)
                break
        for image_id in image_ids:
            runs_of_build = [run for run in runs_there if run.record.image_id == image_id]
            deciding.append(runs_of_build)
    return deciding


def aggregate_runs(
    runs: Sequence[Run], accepted: DriverRange, builds: Sequence[Build]
) -> AggregatedRuns | None:
    """None if no run gave an answer. An `error` is no answer, so it displaces nothing.

    `builds` are those of the recipe, oldest first.
    """
    answers = _with_status(runs, Status.PASS, Status.FAIL)
    # A venv borrows its host's compiler and libraries, so it says nothing against an image.
    in_docker = [run for run in answers if run.record.runtime == "docker"]
    if in_docker:
        answers = in_docker
    if not answers:
        return None
    excused, counting = [], []
    for run in answers:
        if run.record.status is Status.FAIL and _only_the_driver_was_old(run.record, answers, accepted):
            excused.append(run.record)
        else:
            counting.append(run)

    deciding, failures, flaky = [], [], False
    for runs_of_build in _runs_of_deciding_builds(counting, builds):
        deciding += runs_of_build
        if failed := _with_status(runs_of_build, Status.FAIL):
            failures += failed
            flaky = flaky or len(failed) < len(runs_of_build)

    failed_builds = {run.record.image_id for run in _with_status(counting, Status.FAIL)}
    passes: dict[str, dict[Hardware, Evidence]] = {}
    for _, record in _with_status(counting, Status.PASS):
        if record.image_id and record.image_id not in failed_builds:
            passes.setdefault(record.image_id, {})[_hardware(record)] = record
    return AggregatedRuns(latest(failures or deciding), flaky, passes, tuple(excused))


def blessed_build(runs_by_probe: Sequence[AggregatedRuns], gpu: str) -> tuple[str | None, tuple[Tested, ...]]:
    """The build that passed every required probe most recently, and where it did."""
    passes_by_probe = [runs.passes for runs in runs_by_probe]
    candidates = []
    for image_id in passes_by_probe[0]:
        passes = [by_image.get(image_id, {}) for by_image in passes_by_probe]
        records: list[Evidence] = []
        for by_hardware in passes:
            records += by_hardware.values()
        if all(passes) and (gpu == CPU or any(record.on_device for record in records)):
            last_pass = max(record.place_in_time for record in passes[0].values())
            candidates.append((last_pass, image_id))
    if not candidates:
        return None, ()
    _, image_id = max(candidates)
    return image_id, _hardware_that_passed_all([by_image[image_id] for by_image in passes_by_probe])


def _hardware_that_passed_all(passes: Sequence[Mapping[Hardware, Evidence]]) -> tuple[Tested, ...]:
    tested = []
    for gpu_name, driver in passes[0]:
        if gpu_name and driver and all((gpu_name, driver) in of_probe for of_probe in passes):
            tested.append((gpu_name, driver))
    return tuple(Tested(gpu_name, driver) for gpu_name, driver in sorted(tested))
