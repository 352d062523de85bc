"""Installers and builds that fail: the answer claims only what the log and the catalog support."""

import pytest
from support.logs import SITE, answer, first

NO_CHANNEL = "PackagesNotFoundError: The following packages are not available from current channels:\n\n"
NO_SOLUTION = "x No solution found when resolving dependencies:\n"
CONFLICT = "The conflict is caused by:\n"
TWO_CUDAS = "The detected CUDA version (11.8) mismatches the version that was used to compile PyTorch (12.4)."
ON_A_MAC = "\n  at ~/Library/Caches/pypoetry/chooser.py:70 in choose_for"


def not_found(requirement, offered):
    error = "ERROR: Could not find a version that satisfies the requirement"
    return f"{error} {requirement} (from versions: {offered})"


@pytest.mark.parametrize(
    ("log", "right", "wrong"),
    [
        (not_found("torch==1.6.0", "0.1.2, 0.1.2.post1, 0.1.2.post2"), "64-bit", "torch==0.1.2"),
        ("Python 3.11.4\n" + not_found("torch==1.13.0", "2.0.0, 2.0.1"), "--python 3.10", "to 3.11"),
        (not_found("xformers==0.0.24+cu118", "0.0.23, 0.0.24, 0.0.25"),
         "--torch-backend cu118 xformers==0.0.24+cu118", "withdrawn"),
        (not_found("xformers==0.0.30+cu126", "0.0.29, 0.0.30"), "cu126 xformers==0.0.30`", "withdrawn"),
        ("Looking in indexes: https://mirror.example/whl/cu121\n" + not_found("torch==2.7.0", "2.5.1+cu121"),
         "never built for cu121", "newer Python"),
        ("Python 3.11.4\n" + not_found("torch==2.8.0", "2.5.1, 2.6.0"), "glibc 2.28", "newer Python"),
        (not_found("torch>=2.4", "2.1.2, 2.2.2"), "arm64", "newer Python"),
        (not_found("triton-windows", "none"), "only for 64-bit Windows", "pip install triton-windows"),
        ("Unable to find installation candidates for torch (2.1.2)", "--python 3.11", "does not say"),
        ("Unable to find installation candidates for nvidia-cufft-cu12 (11.0.2.54)" + ON_A_MAC,
         "macOS has no CUDA", "too new"),
        ("Unable to find installation candidates for torch (2.6.0)" + ON_A_MAC, "Rosetta", "too new"),
        (NO_SOLUTION + "Because torch==2.1.2 has no wheels with a matching Python ABI tag", "--python 3.11",
         "name the pins"),
        (NO_SOLUTION + "Because there is no version of tqdm==4.67.1, we give up.\n\n"
         "hint: `tqdm` was found on https://mirror.example, but not at the requested version",
         "unsafe-best-match", "older Python"),
        (NO_CHANNEL + "  - cudatoolkit=11.3\n\n  - https://conda.example/osx-arm64", "macOS has no CUDA",
         "conda-forge"),
        (NO_CHANNEL + "  - cudatoolkit=12.1", "cuda-toolkit", "Pythons"),
        (NO_CHANNEL + "  - pytorch==2.6.0", "ends at PyTorch 2.5.1", "Pythons"),
        ("  - nothing provides __cuda needed by jaxlib-0.4.30", "CONDA_OVERRIDE_CUDA", "Pythons"),
        (CONFLICT + "The user requested torch==2.1.2\nxformers 0.0.27 depends on torch==2.3.1",
         "pin xformers==0.0.23.post1", "unpin"),
        (CONFLICT + "torchvision 0.15.2 depends on torch==2.0.1\nwidget 3.0 depends on torch>=2.2",
         "no torch suits both", "Change your pin"),
        ("Because torchvision (0.19.0) depends on torch (2.4.0), version solving failed.",
         "needs torch==2.4.0", "Loosen"),
        ("- triton requires Python <3.14,>=3.9, so it will not be installable for Python >=3.14\n"
         "So, version solving failed.", "narrow the project's Python range", "Loosen"),
        ("/opt/conda/include/std_function.h:435:145: error: parameter packs not expanded with '...'",
         "gcc=10 gxx=10", "11.7"),
        ('error: exception specification is incompatible with that of previous function "sinpi"',
         "noexcept(true)", "NVCC_CCBIN"),
        ("error: [Errno 2] No such file or directory: ':/opt/cuda/bin/nvcc'", "colon", "conda install"),
        ("error: [Errno 2] No such file or directory: 'C:/cuda/bin/nvcc'", "finds no nvcc", "colon"),
        ("Could not find the bitsandbytes CUDA binary at /bitsandbytes/bitsandbytes/libbitsandbytes_cuda124",
         "clone of its source", "libcudart"),
        (f"torch==2.10.0+cu130\nOSError: {SITE}/torchcodec/libtorchcodec_core7.so: undefined symbol: torch_x",
         "torch==2.10.0+cu130", "cu128"),
        ("torch==2.3.0a0\nImportError: cannot import name 'triton_key' from 'triton.compiler.compiler'",
         "a triton of its own", "X.Y"),
        (f'File "/tmp/pip-build-env-x1/lib/torch/utils/cpp_extension.py", line 5, in check\n{TWO_CUDAS}',
         "--no-build-isolation", "keep the toolkit"),
        (TWO_CUDAS, "keep the toolkit", "--no-build-isolation"),
        (TWO_CUDAS.replace("11.8", "10.1"), "toolkit 12.4", "for CUDA 10"),
        ("RuntimeError: ('The detected CUDA version (%s) mismatches the version that was used to compile"
         "PyTorch (%s).', '13.0', '12.8')", "toolkit 12.8", "another CUDA"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_86'", "+PTX", "dropped"),
        (f"torch==2.8.0\nflash-attn==2.8.3\n{SITE}/flash_attn_2_cuda.abi3.so: undefined symbol: _ZN3c104cuda",
         "FORCE_BUILD", "uninstall -y flash-attn"),
        ("src/knn.cu(12): error: no instance of overloaded function matches", "another torch", "above"),
        ("compiled_autograd.h(1134): error C2872: 'std': ambiguous symbol", "-DUSE_CUDA", "above"),
        ("a.cpp(1): fatal error C1083: Cannot open include file: 'omp.h'", "Native Tools", "above"),
        ("ninja: error: Stat(C:/t/a.obj): Filename longer than 260 characters", "LongPathsEnabled", "nvcc"),
        ("clang: error: unsupported option '-fopenmp'", "libomp", "nvcc"),
        ("OSError: [Errno 116] Stale file handle: '/h/.triton/cache/a/b.so'", "TRITON_CACHE_DIR", "address"),
        ("ImportError: cannot import name 'UnencryptedCookieSessionFactoryConfig' from 'pyramid.session'",
         "NVIDIA/apex", "-U apex"),
        ("NameError: name 'scan_cuda' is not defined", "compiled extension", "slip"),
        ("NameError: name 'use_cuda' is not defined", "own code", "compiled extension"),
        ("error: subprocess-exited-with-error\nModuleNotFoundError: No module named 'packaging'",
         "--no-build-isolation", "PYTHONPATH"),
        ('File "/w/apex/setup.py", line 9, in version\n    check_output([home + "/bin/nvcc", "-V"])\n'
         "TypeError: unsupported operand type(s) for +: 'NoneType' and 'str'", "CUDA_HOME", "wrong kind"),
        ("Looking in indexes: https://mirror.example/whl/nightly/cu128\n" + not_found("numpy", "none"),
         "--extra-index-url", "64-bit"),
        ("Looking in indexes: https://a.example, https://b.example/whl/cu128\n" + not_found("numpy", "none"),
         "did not reach", "looked only"),
        ("has inconsistent Name: expected 'a-b', but metadata has 'a_b'\n" + not_found("a-b>=2", "1.0, 2.1"),
         "--upgrade pip", "Pythons"),
        ("ERROR: THESE PACKAGES DO NOT MATCH THE HASHES FROM THE REQUIREMENTS FILE.", "purge", "doctor"),
        ("Using cached tokenizers-0.13.3.tar.gz\nCMake Error at CMakeLists.txt:3", "no wheel", "nvcc"),
        ("CMake Error at line 3\nCompatibility with CMake < 3.5 has been removed", "POLICY", "nvcc"),
        ("RuntimeError: Detected that PyTorch and torch_cluster were compiled with different CUDA versions.",
         "torch-cluster", "torchvision"),
        ("The build backend returned an error\nbuild_meta\nModuleNotFoundError: No module named 'torch'",
         "extra-build-dependencies", "pip's"),
        ("RuntimeError: Could not load libtorchcodec.\nThe PyTorch version (2.8.0+cu126) is not compatible",
         "torchcodec==0.7", "README"),
    ],
)  # fmt: skip
def test_what_is_said_and_what_is_not(log, right, wrong):
    text = answer(log)
    assert right in text and wrong not in text


def test_one_command_is_not_given_twice():
    log = 'File "/env/lib/python3.8/site-packages/torch/nn/functional.py", line 7, in gelu\n'
    fix = first(log + "RuntimeError: nvrtc: error: invalid value for --gpu-architecture").fix
    assert fix.count("pip install") == 1
