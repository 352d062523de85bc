"""Failed builds: a direction or a culprit is named only where the log shows it."""

import pytest
from support.logs import first

NO_ARCH = "nvcc fatal   : Unsupported gpu architecture 'compute_{}'\n"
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
    ],
)
def test_what_is_said_and_what_is_not(log, right, wrong):
    finding = first(log)
    answer = f"{finding.message} {finding.fix}"
    assert right in answer and wrong not in answer
