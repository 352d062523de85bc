"""Reads the setup from a Python environment and this machine, for a log that does not give it."""

import os
from pathlib import Path

from gpumatrix.advice.doctor.children import ChildFailed
from gpumatrix.advice.doctor.hardware import query_nvml
from gpumatrix.advice.doctor.interpreter import find_python, inspect_python
from gpumatrix.advice.explain.distributions import package_names
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.errors import BadInput
from gpumatrix.model.families import TORCH
from gpumatrix.probes.installed import cuda_versions, platform_name
from gpumatrix.verdicts.nvidia import is_toolkit_wheel
from gpumatrix.verdicts.torch_builds import backend_of
from gpumatrix.verdicts.versions import local_label, minor_release


def read_setup(python: str) -> LoggedEnvironment:
    """`python` is an interpreter or its environment. None of its packages is imported."""
    try:
        interpreter = inspect_python(find_python(python))
    except ChildFailed as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{python}: does not start as a Python interpreter. {reason}") from error
    packages, folder = {}, None
    for name, distribution in sorted(interpreter.installed.items()):
        if name in package_names() or is_toolkit_wheel(name):
            packages[name] = distribution.version
            folder = str(distribution.metadata.parent)
    if TORCH in packages and not local_label(packages[TORCH]):
        cuda = cuda_versions(interpreter.installed)
        packages[TORCH] += f"+{backend_of(cuda[0]) if cuda else 'cpu'}"
    gpus = query_nvml().gpus
    return LoggedEnvironment(
        gpu=gpus[0].gpu if gpus else None,
        driver=gpus[0].driver if gpus else None,
        python=minor_release(interpreter.version),
        platform=platform_name(),
        conda=any((prefix / "conda-meta").is_dir() for prefix in interpreter.executable.parents[:2]),
        packages=packages,
        container=Path("/.dockerenv").exists() or "KUBERNETES_SERVICE_HOST" in os.environ,
        wsl=Path("/usr/lib/wsl").is_dir(),
        site_packages=folder,
        read_from=str(interpreter.executable),
    )
