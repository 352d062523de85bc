"""Triton, whose release follows from torch's."""

from gpumatrix.advice.explain.failure import Failure
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.families import TORCH
from gpumatrix.verdicts.requirements import needs
from gpumatrix.verdicts.versions import minor_release, numbers, release_of, within

_EXAMPLES = (
    "2.0.1",
    "2.1.2",
    "2.2.2",
    "2.3.1",
    "2.4.1",
    "2.5.1",
    "2.6.0",
    "2.7.1",
    "2.8.0",
    "2.9.1",
    "2.10.0",
    "2.11.0",
)
# The oldest triton-windows on the index. It also serves torch 2.4, which pins triton 3.0.
FIRST_ON_WINDOWS = "3.1"


def install_triton(failure: Failure) -> str:
    """Words that complete "run ...", for the triton that the installed torch was released with."""
    name = "triton-windows" if failure.on_windows else "triton"
    notes = [] if failure.setup.platform or failure.setup.site_packages else ["triton-windows on Windows"]
    if failure.torch_is_unreleased and not failure.on_windows:
        return (
            "`pip uninstall -y triton`, and install torch again from where it came: a nightly or a vendor's "
            "build brings a triton of its own. If you compiled torch, run `make triton` in its checkout"
        )
    series = _series_for(failure.installed(TORCH))
    if within(failure.installed(TORCH), "<2"):
        series = "2.0"
        notes.append("torch 1.x pins no triton, and this is the nearest")
    if series and failure.on_windows and numbers(series) < numbers(FIRST_ON_WINDOWS):
        if numbers(series) < (3,):
            notes.append("it needs torch 2.4 or later, so upgrade torch first")
        series = FIRST_ON_WINDOWS
    if series is None:
        pairs = []
        for torch in _EXAMPLES:
            each = _series_for(torch)
            if each and not (failure.on_windows and numbers(each) < numbers(FIRST_ON_WINDOWS)):
                pairs.append(f"{each} for {minor_release(torch)}")
        notes.insert(0, f"X.Y follows from your torch: {', '.join(pairs)}")
    command = f'`pip install -U "{name}=={series or "X.Y"}.*"`'
    return f"{command} ({'; '.join(notes)})" if notes else command


def _series_for(torch: str) -> str | None:
    wheel = release_of(load_catalog(), TORCH, torch) if torch else None
    pin = needs(wheel.requires, None).get("triton") if wheel else None
    return minor_release(next(iter(pin.specifier)).version) if pin and pin.specifier else None
