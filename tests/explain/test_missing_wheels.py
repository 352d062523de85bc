"""No wheel is found: the Python, the system or the index is blamed only where the log shows it."""

import pytest
from support.logs import answer

from gpumatrix.advice.explain.remedies.installs.wheel_pythons import Machine, releases_of
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.target import LINUX, WINDOWS

IGNORED = (
    "ERROR: Ignored the following versions that require a different python version: "
    "1.2.0 Requires-Python >=3.8,<3.11\n"
)
ONLY_CU121 = "Looking in indexes: https://mirror.example/whl/cu121\n"


def not_found(requirement, offered):
    error = "ERROR: Could not find a version that satisfies the requirement"
    return f"{error} {requirement} (from versions: {offered})"


@pytest.mark.parametrize(
    ("requirement", "machine", "right", "wrong"),
    [
        ("tensorflow==1.15.0", Machine(LINUX, "3.9"), "python=3.7", "glibc"),
        ("tensorflow==2.1.0", Machine(LINUX, "3.7", "2.5"), "--upgrade pip", "environment again"),
        ("tensorflow==2.9.1", Machine("macos-aarch64", "3.11"), "tensorflow-macos", "environment again"),
        ("tensorflow<2.11", Machine(WINDOWS, "3.12"), "--python 3.10", "glibc"),
        ("torch==1.5.1", Machine(WINDOWS, "3.7"), "no torch 1.5.1 for Windows", "environment again"),
        ("torch==2.6.0", Machine(LINUX, "3.8"), "--python 3.10", "glibc"),
        ("torch==2.8.0", Machine(LINUX, "3.11", "2.17"), "glibc 2.28", "environment again"),
        ("torch>=2.4", Machine("macos-x86_64", "3.10"), "Rosetta", "glibc"),
        ("torch==1.9.0+cu111", Machine(LINUX, "3.11"), "--python 3.9", "glibc"),
        ("torch==1.9.0+cu111", Machine(LINUX, "3.8"), "--torch-backend cu111", "environment again"),
    ],
)
def test_the_releases_offered_tell_what_is_wrong_with_the_machine(requirement, machine, right, wrong):
    package = requirement.split("=")[0].split("<")[0].rstrip(">")
    offered = [release.version for release in releases_of(package) if release.runs_on(machine)]
    said = answer(not_found(requirement, ", ".join(offered)))
    assert right in said and wrong not in said


@pytest.mark.parametrize(
    ("log", "right", "wrong"),
    [
        (ONLY_CU121 + not_found("torchvision", "none"), "Python 3.8 to 3.12", "2.7"),
        ("Python 3.12.1\n" + not_found("torch", "none"), "--python 3.11", "+cu"),
        ("D:\\Python38-32\\Scripts\n" + not_found("tensorflow", "none"), "is 32-bit", "Most often"),
        ("FROM python:3.12-alpine\n" + not_found("torch", "none"), "musl", "32-bit"),
        (not_found("torch==0.4.0", "1.0.0, 1.1.0"), "no longer has", "too new"),
        (not_found("torch==2.3.0a0+6ddf5cf", "2.2.0, 2.3.0"), "torch==2.3.0", "environment again"),
        (not_found("nvidia-cudnn-cu11==8.5.0.96", "8.9.4.25"), "only for Linux", "too new"),
        (not_found("setuptools>=61", "none"), "proxy", "32-bit"),
        (not_found("tensorflow-gpu==2.4.0", "2.12.0"), "--python 3.8", "==2.12.0"),
        (not_found("torch~=1.10.0", "1.11.0, 1.12.0"), "Python 3.6 to 3.9", "on Linux"),
        (not_found("cv2", "none"), "opencv-python", "32-bit"),
        (not_found("cudatoolkit==11.3", "none"), "conda package", "32-bit"),
        ("ERROR: Ignored the following versions that require a different python version: 3.0 Requires-Python"
         " >=3.11\n" + not_found("widget==3.0", "1.0, 2.0"), "--python 3.11", "glibc"),
        ("ERROR: Package 'widget' requires a different Python: 3.13.1 not in '<3.12,>=3.9'", "--python 3.11",
         "earlier release"),
        ("E: Unable to locate package libcudnn8", "NVIDIA's repository", "Python"),
        ("ResolvePackageNotFound:\n  - zlib==1.2.11=h7b6447c_3", "build strings", "Python"),
    ],
)  # fmt: skip
def test_other_reasons_are_told_apart(log, right, wrong):
    said = answer(log)
    assert right in said and wrong not in said


def test_the_table_agrees_with_the_catalog_on_linux():
    catalog = load_catalog()
    compared = [(each, catalog.get("torch", each.version)) for each in releases_of("torch")]
    compared = [(release, wheel) for release, wheel in compared if wheel]
    assert len(compared) > 30
    for release, wheel in compared:
        assert tuple(release.pythons[LINUX]) == wheel.pythons


@pytest.mark.parametrize(
    ("log", "right", "wrong"),
    [
        (not_found("detectron2", "none"), "detectron2.git", "32-bit"),
        (not_found("paddlepaddle-gpu==3.1.0", "2.6.1, 2.6.2"), "Paddle's own index", "newer Python"),
        (not_found("torch-sparse==0.6.17+pt20cu117", "0.6.17"), "PyG's wheel page", "drop"),
        (not_found("widget", "none") + "\nPython 3.14.0", "--python 3.12", "32-bit"),
        (IGNORED + not_found("widget", "none"), "--python 3.10", "32-bit"),
        ("Collecting scipy\n" + IGNORED + not_found("widget", "none"), "list of files", "passed over"),
        (not_found("pickle", "none"), "comes with Python", "32-bit"),
        (IGNORED + not_found("torch", "none"), "32-bit", "passed over"),
        ("Linux aarch64\n" + not_found("triton==3.1.0", "3.5.0"), "begin at 3.5.0", "environment again"),
        ("Linux aarch64\n" + not_found("triton==2.1.0", "none"), "begin at 3.5.0", "older Python"),
        (not_found("triton==2.1.0", "none"), "triton-windows", "older Python"),
        (not_found("jaxlib==0.4.7+cuda11.cudnn86", "0.4.7"), "with -f", "torch"),
        ("Retrying after connection broken by 'E'\n" + not_found("faiss-gpu", "none"), "network", "conda"),
        ("uv sync\n" + not_found("torch==2.6.0", "none") + "\nPython 3.8.10", "uv python pin", "uv venv"),
        ("/app/venv/bin/pip\nPython 3.8.10\n" + not_found("torch==2.6.0", "none"), "3.10 venv`", "pin 3"),
    ],
)
def test_the_place_or_the_python_that_has_it_is_named(log, right, wrong):
    assert right in answer(log) and wrong not in answer(log)
