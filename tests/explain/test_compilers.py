"""Failed builds: a direction or a culprit is named only where the log shows it."""

import pytest
from support.logs import answer, explained

NO_ARCH = "nvcc fatal   : Unsupported gpu architecture 'compute_{}'\n"
NO_ATOMIC = 'a.cu(4): error: no instance of overloaded function "atomicAdd" matches the argument list\n'
TWO_CUDAS = "The detected CUDA version ({}) mismatches the version that was used to compile PyTorch ({})."


@pytest.mark.parametrize(
    ("log", "right", "wrong"),
    [
        (NO_ARCH.format(61), "older or newer", "has dropped"),
        (NO_ARCH.format(61) + "I use CUDA 7.5", "too old", "has dropped"),
        (NO_ARCH.format(61) + "I use CUDA 13.0", "has dropped", "too old"),
        (NO_ARCH.format(30), "before CUDA 11", "too old"),
        (NO_ARCH.format(86) + "My GPU is a GTX 1070", "does not need it", "install the CUDA toolkit"),
        (NO_ARCH.format(89) + "I use CUDA 12.1", "which -a nvcc", "toolkit 11.8"),
        (NO_ARCH.format(120) + "torch==2.3.1+cu118", "both torch", "in torch's major"),
        (TWO_CUDAS.format("11.3", "10.2"), "Keep the toolkit", "To make them agree"),
        ("gcc versions later than 4.9 are not supported! unsupported GNU version", "g++-4.9", "g++-4 "),
        ("nvcc fatal   : Unknown option 'pthread'", "-Xcompiler", "is older than"),
        ("nvcc fatal   : Unknown option '-threads'", "is older than", "-Xcompiler"),
        ("a.cu:3:10: fatal error: cuda_bf16.h: No such file or directory", "is older than", "partial"),
        ("a.cu:3:10: fatal error: cudnn.h: No such file or directory", "cuDNN", "whole CUDA toolkit"),
        ("a.c:3:10: fatal error: png.h: No such file or directory", "development package", "nvcc"),
        ("g++: error: unrecognized command line option '-m64'", "another kind of processor", "too old"),
        ("nvcc error   : 'cudafe++' died with status 0xC0000005", "32-bit cl.exe", "are newer than"),
        ("LINK : fatal error LNK1104: cannot open file 'python39.lib'", "`libs`", "apt install"),
        ("nvcc fatal   : Cannot find compiler 'cl.exe' in PATH", "Native Tools", "apt install"),
        ("make: nvcc: Command not found", "If a toolkit is installed", "VERSION"),
        ("ValueError: Unknown CUDA arch (7.5,8.6) or GPU not supported", "semicolons", "Install a torch"),
        (
            NO_ARCH.format(75) + "/opt/cuda-8.0/bin/nvcc failed\nCUDA Version: 10.2",
            "6.1 at most",
            "names CUDA",
        ),
        (NO_ARCH.format("100a"), "12.8 or later", "+PTX"),
        ("Fedora 40\nunsupported GNU version! gcc versions later than 13 are not", "gcc 13", "apt"),
        (NO_ATOMIC + "My GPU is a GTX 1070", "-arch to 6.1", "use a newer GPU"),
        ("a.ptx, line 8; error : Instruction 'vote' without '.sync' is not supported", "_sync", "newer GPU"),
        ("a.cu(2): error: texture is not a template", "CUDA 12 removed", "host compiler"),
        ('a.cu(2): error: function "atomicAdd(double *, double)" has already been defined', "#if", "torch"),
        ("ROCm 6.2, Radeon RX 6800\nOSError: CUDA_HOME environment variable is not set", "hipcc", "devel"),
        ("Couldn't invoke ptxas\nError: libdevice not found at ./libdevice.10.bc", "XLA_FLAGS", "executable"),
        (
            "RTX 4080\nError compiling program: nvrtc: error: invalid value for --gpu-architecture",
            "OpenMM",
            "torch",
        ),
        ("RuntimeError: you must install APEX with --cpp_ext", "APEX_CUDA_EXT=1", "-e ."),
        ("NameError: name 'autogptq_cuda_64' is not defined", "kernels", "slip"),
        ("ERROR: Failed building wheel for cupy", "cupy-cuda12x", "torch"),
    ],
)
def test_what_is_said_and_what_is_not(log, right, wrong):
    text = answer(log)
    assert right in text and wrong not in text


@pytest.mark.parametrize(
    "log",
    [
        "CMake Error at Id.cmake:47 (message):\n  No CUDA toolset found.",
        "File \"e.py\", line 5, in _get_cuda_arch_flags\n  arch_list[-1] += '+PTX'\n"
        "IndexError: list index out of range",
        "LINK : fatal error LNK1181: cannot open input file 'aio.lib'\nRuntimeError: CUDA out of memory.",
    ],
)
def test_one_failure_gets_one_fix(log):
    assert len([finding for finding in explained(log).findings if finding.fix]) == 1
