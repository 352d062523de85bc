"""Every fix must read as sentences, and its commands must suit the setup, whatever the log leaves out."""

import re

import pytest
from packaging.requirements import Requirement
from support.logs import SITE, first, traceback

from gpumatrix.advice.explain.cures import load_cures
from gpumatrix.advice.explain.failure import Failure
from gpumatrix.advice.explain.placeholders import fill_in
from gpumatrix.advice.explain.setup import LoggedEnvironment
from gpumatrix.advice.explain.signatures import load_signatures
from gpumatrix.catalog.store import load_catalog
from gpumatrix.model.verdict import Cause

FIXES = [rule.signature.fix for rule in load_signatures()] + [cure.fix for cure in load_cures().values()]
GARBLED = re.compile(
    r"\{[a-z_]+(?::[^}]*)?\}|\b(?:an?|the|older|newer|your|this|that) the package that"
    r"|`[^`]*the package that[^`]*`"
    r"|[=(]None|\S  \S|[a-z]\.\.(?!\.)|\w==[\"` ]"
)
WINDOWS = LoggedEnvironment("sm_86", "560.94", "3.11", "windows-x86_64", packages={"torch": "2.4.1+cu121"})


@pytest.mark.parametrize(
    ("setup", "before"), [(LoggedEnvironment(), ()), (WINDOWS, (f'File "{SITE}/tool/a.py", line 1, in f',))]
)
def test_no_fix_is_garbled(setup, before):
    failure = Failure(Cause.UNKNOWN, "RuntimeError: broken", before, (), setup)
    garbled = []
    for template in FIXES:
        fix = fill_in(template, failure)
        commands, prose = fix.split("`")[1::2], re.sub(r"`[^`]*`", "COMMAND", fix)
        if fix.count("`") % 2 or any(map(GARBLED.search, [prose, *(f"`{each}`" for each in commands)])):
            garbled.append(fix)
    assert garbled == []


def test_a_pin_of_a_catalogued_package_names_a_release():
    catalog = load_catalog()
    # The catalog begins later than these releases.
    older = {"tensorflow<2.11", "tensorrt<9"}
    commands = re.findall(r"`pip install ([^`]*)`", " ".join(FIXES))
    pins = {word.strip('"') for command in commands for word in command.split() if re.search("[<>=]", word)}
    absent = []
    for pin in map(Requirement, pins - older):
        versions = catalog.versions(pin.name)
        if versions and not any(pin.specifier.contains(version) for version in versions):
            absent.append(str(pin))
    assert absent == []


@pytest.mark.parametrize(
    ("template", "fix"),
    [
        ("`export A_B=1 C_D=2`", '`set "A_B=1" && set "C_D=2"`'),
        ('`CMAKE_ARGS="-DX=on" pip install x`', '`set "CMAKE_ARGS=-DX=on" && pip install x`'),
        ('`pip install "triton<3.2"`', '`pip install "triton-windows<3.2"`'),
        ("{triton}", '`pip install -U "triton-windows==3.1.*"`'),
    ],
)
def test_commands_are_for_windows_there(template, fix):
    assert fill_in(template, Failure(Cause.UNKNOWN, "", (), (), WINDOWS)) == fix


def test_a_pin_that_is_met_says_so():
    error = "ValueError: Unable to avoid copy while creating an array as requested."
    assert "(the log shows numpy 1.26.4 already)" in first(f"numpy==1.26.4\n{error}").fix
    assert "already" not in first(f"numpy==2.1.0\n{error}").fix


def test_numpy_is_not_both_pinned_and_upgraded():
    error = "ValueError: Unable to avoid copy while creating an array as requested."
    assert "upgrade numpy" not in first(traceback(error, f"{SITE}/numpy/core.py")).fix


def test_keeping_torch_keeps_it():
    log = f"torch==2.2.1\nvllm==0.3.2\nImportError: {SITE}/vllm/_C.so: undefined symbol: _ZN2at4_ops3addEv"
    kept = first(log).fix.partition("keep your torch")[2]
    assert re.findall(r" torch==([\d.]+)", kept) in ([], ["2.2.1"])


def torch_memory(requested, free, allocated, unused):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested} GiB. GPU 0 has a total "
        f"capacity of 24.00 GiB of which {free} GiB is free. Of the allocated memory {allocated} GiB is "
        f"allocated by PyTorch, and {unused} GiB is reserved by PyTorch but unallocated."
    )


def uv_refusal(hint):
    return (
        "error: Distribution `x==1.0` doesn't have a source distribution or wheel for the "
        f"current platform\nhint: {hint}"
    )


NO_RELEASE = (
    "ERROR: Could not find a version that satisfies the requirement widget=={} (from versions: 2.0, 4.0)"
)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (torch_memory(40, 20, 3, 0.5), "larger than the whole GPU"),
        (torch_memory(1, 0.5, 3, 0.5), "20.0 of the GPU's 24.0 GiB are held outside"),
        (torch_memory(2, 0.5, 15, 8), "expandable_segments:True"),
        (torch_memory(2, 0.5, 22, 0.5), "Fix: Lower the batch size"),
        (
            "CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 8.00 GiB total "
            "capacity; 1.00 GiB already "
            "allocated; 0 bytes free; 1.50 GiB reserved in total by PyTorch)",
            "6.5 of the GPU's 8.0 GiB",
        ),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory\n total allocation: 30.50GiB", "needs 30.5 GiB"),
        (
            uv_refusal(
                "You're on Linux (`manylinux_2_26_x86_64`), but `x` only has wheels for the following "
                "platforms: `manylinux_2_28_x86_64`, `win_amd64`"
            ),
            "glibc 2.26, and the release's wheels need 2.28",
        ),
        (
            uv_refusal(
                "You're on Windows (`win_amd64`), but `x` only has wheels for the following "
                "platform: `manylinux_2_28_x86_64`"
            ),
            "this machine needs win_amd64",
        ),
        (
            uv_refusal(
                "You're using CPython 3.13 (`cp313`), but `x` only has wheels with the following "
                "Python ABI tags: `cp39`, `cp311`"
            ),
            "uv venv --python 3.11",
        ),
        (
            "Cuda failure: no kernel image is available for execution on the device",
            "CMAKE_CUDA_ARCHITECTURES",
        ),
        ("RuntimeError: CUDA error: no kernel image is available for execution", "does not say whose kernel"),
        (
            "GPU0 is of cuda capability 3.0.\nPyTorch no longer supports this GPU because it is too old.",
            "or the CPU",
        ),
        (
            "RTX 3090\ntorch==2.5.1+cu124\nRuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED",
            "so keep it",
        ),
        ("torch==2.4.1+cu121\nnvcc fatal : Unsupported gpu architecture 'compute_89'", "cuda-12.1.0"),
        ("OS: Windows 11\nRuntimeError: Found no NVIDIA driver on your system.", "driver for Windows"),
        (
            "RTX 4090\ntorch==1.12.1+cu113\nnvrtc: error: invalid value for --gpu-architecture",
            "torch==2.0.1+cu118",
        ),
        (
            "torch==1.13.1+cu117\nValueError: Unknown CUDA arch (8.9) or GPU not supported",
            "torch==2.0.1+cu118",
        ),
        ("GPU: Tesla T4\nRuntimeError: PassManager::run failed", "older than Ampere"),
        ("Could not load dynamic library 'libcublas.so.11'; dlerror: libcublas.so.11", "cudnn=8.1"),
        (
            "E external/org_tensorflow/dnn.cc:1] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR",
            "jax",
        ),
        ("ptxas k.ptx, line 6; error : PTX .version 8.4 does not support .target sm_120a", "triton together"),
        ("nvidia-container-cli: initialization error: cuda error: unknown error", "work on the host"),
        ("OP_REQUIRES failed at xla_ops.cc:1 : Not found: ./bin/ptxas not found", "ptxas, was not found"),
        ("RTX 4090\nnvrtc: error: invalid value for --gpu-architecture", "torch==2.0.1+cu118"),
        (NO_RELEASE.format("1.0"), "Python is too new"),
        (NO_RELEASE.format("3.0"), "may not exist"),
        (NO_RELEASE.format("5.0"), "need a newer Python"),
        (
            "Python version: 3.10.4\nERROR: No matching distribution found for torch==2.1.0",
            "Python 3.10 is among those",
        ),
        ("AttributeError: module 'ml_dtypes' has no attribute 'float8_e4m3b11'", "ml_dtypes==0.2.0"),
        ("AttributeError: module 'ml_dtypes' has no attribute 'float4_e2m1fn'", "ml_dtypes>=0.5"),
        ("AttributeError: module 'ml_dtypes' has no attribute 'float9'", "does not say whether"),
        ("AttributeError: module 'torch.library' has no attribute 'custom_op", "from 2.4 on"),
        ("torch==2.0.1+cu118\nwhisper: Could not locate cudnn_ops64_9.dll.", "nvidia-cudnn-cu12=="),
        (
            "OS: Windows 11\nUnexpected error from cudaGetDeviceCount(). Error 500: named symbol not found",
            "Docker Desktop",
        ),
        ("OutOfResources: out of resource: shared memory, Required: 81920, Hardware limit: 65536.", "Turing"),
        (
            "The procedure entry point ?f@Tensor@at@@QEBA could not be located in the dynamic link library\n"
            r"C:\app\Lib\site-packages\xformers\_C.pyd",
            "xformers was built against another torch",
        ),
    ],
)
def test_the_answer_follows_from_the_details(log, words):
    finding = first(log)
    assert words in f"{finding.message} Fix: {finding.fix}"
