"""Settles the clues of a whole log, which may contradict each other, into one setup."""

import re
from collections.abc import Iterable

from gpumatrix.advice.explain.clues import UNAVAILABLE, Trust, clues_in, site_packages_in
from gpumatrix.advice.explain.gpu_clues import gpu_clues_in
from gpumatrix.advice.explain.lines import LogLine
from gpumatrix.advice.explain.prose import spelt_out
from gpumatrix.advice.explain.setup import INTEL_MACOS, MACOS, LoggedEnvironment
from gpumatrix.advice.explain.system_clues import SYSTEM, system_clues_in
from gpumatrix.model.families import TORCH
from gpumatrix.model.target import LINUX, LINUX_ARM, WINDOWS

_MAX_READINGS = 8
_COMPOSE_PREFIX = re.compile(r"[a-z][-_]\d\d? +\|")
# These keys have no value: all that counts is that a line showed them.
_SIGNS = ("listed", "linux_loader", "conda", "container", "amd", "jetson", "wsl", "apple")


class EnvironmentReader:
    def __init__(self) -> None:
        # For each key, the different values that were read with the highest trust, in the log's order.
        self._readings: dict[str, tuple[list[str], Trust]] = {}

    def feed(self, lines: Iterable[LogLine]) -> None:
        for line in lines:
            text = spelt_out(line.text)
            clues = [*clues_in(line.text, text), *gpu_clues_in(text), *system_clues_in(text)]
            for key, value, trust in clues:
                self._record(key, value, trust)
            if _COMPOSE_PREFIX.search(line.prefix):
                self._record("container", "", Trust.MENTIONED)
            if "site_packages" not in self._readings and (folder := site_packages_in(line.text)):
                self._record("site_packages", folder, Trust.MENTIONED)

    def _record(self, key: str, value: str, trust: Trust) -> None:
        values, best = self._readings.get(key, ([], trust))
        if not values or trust > best:
            # What an installer put there outranks earlier readings, but not a later installer's.
            self._readings[key] = [value], min(trust, Trust.REPORTED)
        elif trust == best and value not in values and len(values) < _MAX_READINGS:
            values.append(value)

    @property
    def torch_was_listed_by_pip(self) -> bool:
        return "listed" in self._readings

    def _settled(self) -> dict[str, str]:
        """One value for each key whose readings agree."""
        settled = {}
        for key, (values, trust) in self._readings.items():
            # An installer did not find such a package, so its version was only a wish.
            if UNAVAILABLE + key in self._readings:
                continue
            if key in _SIGNS or key.startswith(UNAVAILABLE):
                continue
            if key == "platform":
                folders, _ = self._readings.get("site_packages", ([""], trust))
                value = _one_platform(set(values), folders[0], "linux_loader" in self._readings)
            elif key == "embedded_python" or (key == "gpu" and trust > Trust.MENTIONED):
                value = values[0]
            else:
                value = _fullest(values)
            if value is not None:
                settled[key] = value
        return settled

    def finish(self) -> LoggedEnvironment:
        values = self._settled()
        gpu, driver = values.pop("gpu", None), values.pop("driver", None)
        python, platform = values.pop("python", None), values.pop("platform", None)
        site_packages = values.pop("site_packages", None)
        embedded_python = values.pop("embedded_python", None)
        cuda_of_torch = values.pop("cuda", None)

        packages, system = {}, {}
        for key, version in sorted(values.items()):
            if key.startswith(SYSTEM):
                system[key.removeprefix(SYSTEM)] = version
            else:
                packages[key] = version
        if cuda_of_torch and TORCH in packages and "+" not in packages[TORCH]:
            packages[TORCH] += f"+cu{cuda_of_torch.replace('.', '')}"

        seen = self._readings.keys()
        has_nvidia = bool(gpu or driver)
        # People name their laptop too when the program ran elsewhere, so any other sign outweighs that.
        if "apple" in seen and not (platform or has_nvidia or "linux_loader" in seen):
            platform = MACOS
        return LoggedEnvironment(
            gpu=gpu,
            driver=driver,
            python=python,
            platform=platform,
            site_packages=site_packages,
            embedded_python=embedded_python,
            amd="amd" in seen and not has_nvidia,
            jetson="jetson" in seen,
            # Programs on Windows itself advise WSL too.
            wsl="wsl" in seen and (site_packages or "/").startswith("/"),
            conda="conda" in seen,
            container="container" in seen,
            packages=packages,
            system=system,
        )


def _fullest(values: list[str]) -> str | None:
    """2.4.1 and 2.4.1+cu118 are one version. Readings that differ by more than that give none."""
    fullest = max(values, key=len)
    agree = all(value == fullest or fullest.startswith((f"{value}+", f"{value}.")) for value in values)
    return fullest if agree else None


def _one_platform(platforms: set[str], site_packages: str, has_linux_loader: bool) -> str | None:
    # Whoever runs WSL or Docker Desktop names Windows too, but paths and loaders show where Python ran.
    if site_packages.startswith("/") or (has_linux_loader and not site_packages):
        platforms = platforms - {WINDOWS} or {LINUX}
    elif site_packages:
        return WINDOWS
    if INTEL_MACOS in platforms:
        platforms -= {MACOS}
    elif MACOS in platforms:
        platforms -= {LINUX_ARM}
    return platforms.pop() if len(platforms) == 1 else None
