"""The advice for a missing or mismatched library follows the CUDA, the program and the system in the log."""

import pytest
from support.logs import SITE, first, traceback

ABSENT = "cannot open shared object file: No such file or directory"
PROVIDER = "Failed to load library libonnxruntime_providers_cuda.so with error:"


def lacks(library, package):
    return traceback(f"ImportError: {library}: {ABSENT}", f"{SITE}/{package}/core.py")


@pytest.mark.parametrize(
    ("setup", "begins", "offers"),
    [
        ("", "If `find / -name libcublas.so.9.0", "CUDA 9.0 with cuDNN 7"),
        ("My toolkit is CUDA 9.0", "The log shows CUDA 9.0, so most likely", "LD_LIBRARY_PATH"),
        ("My toolkit is CUDA 10.0", "The log shows CUDA 10.0, which does not", "TensorFlow 1.13 to 2.0"),
    ],
)
def test_a_toolkit_that_is_there_is_not_installed_again(setup, begins, offers):
    fix = first(f"{setup}\n{lacks('libcublas.so.9.0', 'tensorflow')}").fix
    assert fix.startswith(begins)
    assert offers in fix


def test_an_extension_is_built_for_torchs_cuda_and_gets_no_second_toolkit():
    fix = first(f"torch==1.8.1+cu111\n{lacks('libcudart.so.10.2', 'fastops')}").fix
    assert "which is 11.1" in fix
    assert "cudatoolkit" not in fix


@pytest.mark.parametrize(
    ("log", "wanted", "unwanted"),
    [
        ("Could not load dynamic library 'cudart64_101.dll'", "cudatoolkit=10.1", "11.2"),
        ("Could not load dynamic library 'libcusolver.so.11'; dlerror: absent", "CUDA 11.2", "cu12"),
        ("Could not load dynamic library 'libcupti.so.10.0'; dlerror: absent", "extras/CUPTI", "conda"),
        ("Could not load library cudnn_cnn_train64_8.dll. Error code 126", "zlibwapi.dll", "pip"),
        (
            f"Could not load library libcublasLt.so.11. Error: libcublasLt.so.11: {ABSENT}",
            "replace cuDNN",
            "torch",
        ),
        (f"./viewer: error while loading shared libraries: libc10.so: {ABSENT}", "libtorch", "import torch"),
        ("The code execution cannot proceed because cufft64_11.dll was not found.", "where /r", "pip"),
        ("LINK : fatal error LNK1181: cannot open input file 'cudart.lib'", "lib\\x64", "LIBRARY_PATH"),
        ("CMake Error: Could NOT find CUDNN (missing: CUDNN_INCLUDE_DIR)", "headers", "loader"),
        ("ImportError: DLL load failed while importing _sqlite3: not found", "activated", "CUDA"),
        ('[WinError 126] Error loading "C:\\e\\torch\\lib\\shm.dll"', "that build again", "torch=="),
        (f"{PROVIDER} libcudnn.so.8: {ABSENT}", "nvidia-cudnn-cu11", "cudnn-cu12"),
        (f"Python 3.7.9\n{PROVIDER} libcublas.so.11: {ABSENT}", "CUDA 11 and cuDNN 8", "pip install"),
        (f"Python 3.9.2\n{PROVIDER} libcublas.so.11: {ABSENT}", "onnxruntime-gpu>=1.19", "[cuda"),
        ("Failed to create TensorrtExecutionProvider.", "Unless you want TensorRT", "[cuda"),
        (lacks("libnccl.so.2", "mxnet"), "here for CUDA 12", "torch"),
        (f"AMD Radeon RX 6700\n{lacks('libcudart.so.12', 'tool')}", "ROCm", "nvidia-"),
        ("OS: macOS 14\nModuleNotFoundError: No module named 'flash_attn'", "sdpa", "pip"),
        (
            "Could not load symbol cublasGetSmCountTarget from cublas64_11.dll. Error code 127",
            "cuDNN 8.1",
            "off PATH",
        ),
        ("external/org_tensorflow/a.cc] Could not load dynamic library 'libcudnn.so.8'", "jaxlib", "conda"),
        ("ImportError: ops.so: undefined symbol: __cudaRegisterLinkedBinary_9", "-dlink", "LD_LIBRARY_PATH"),
        ("ld: cannot find -lcublas_device", "Take it out", "LIBRARY_PATH"),
        (f"CUDA 11.4\n{lacks('libnvrtc.so.11.2', 'cupy')}", "To keep this CuPy", "uninstall"),
    ],
)
def test_the_fix_suits_the_program(log, wanted, unwanted):
    fix = first(log).fix
    assert wanted in fix
    assert unwanted not in fix


@pytest.mark.parametrize(
    ("cuda", "first_pin"), [("11.7", "<1.19"), ("12.2", ">=1.21,<1.27"), ("13.0", ">=1.27")]
)
def test_onnxruntime_is_first_fitted_to_the_machines_cuda(cuda, first_pin):
    fix = first(f"Cuda compilation tools, release {cuda}\n{PROVIDER} libcublasLt.so.12: {ABSENT}").fix
    assert first_pin in fix.split("`")[1]


@pytest.mark.parametrize(
    ("log", "loaded", "wanted"),
    [
        ("Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.10.2.", "9.1", "9.10"),
        (
            "Loaded runtime CuDNN library: 6021 but source was compiled with 5105",
            "6.0",
            "5.1",
        ),
        ("cuDNN version mismatch: PyTorch was compiled against 7401 but linked against 7005", "7.0", "7.4"),
        (
            "cuDNN version incompatibility: PyTorch was compiled  against (9, 10, 2) "
            "but found runtime version (9, 8, 0)",
            "9.8",
            "9.10",
        ),
        ("Paddle is compiled with CUDNN 8.4, but CUDNN version in your machine is 8.1", "8.1", "8.4"),
    ],
)
def test_both_cudnns_are_read_in_each_wording(log, loaded, wanted):
    assert first(log).message == f"cuDNN {loaded} was loaded, and the framework was built for {wanted}."


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (f"{SITE}/fastops/_kernels.so", "compile _kernels.so again"),
        (f"{SITE}/nvidia/cublas/lib/libcublas.so.11", f'LD_LIBRARY_PATH="{SITE}/nvidia/cublas/lib:'),
        ("/opt/cuda/lib64/libcublas.so.11", "`ldd /opt/cuda/lib64/libcublas.so.11`"),
        (f"{SITE}/torch/lib/libtorch_cuda.so", "same release of torch"),
    ],
)
def test_the_file_that_lacks_a_symbol_decides_what_to_change(file, words):
    assert words in first(f"ImportError: {file}: undefined symbol: cublasLtCreate").fix


def test_tensorflows_remark_on_tensorrt_is_not_the_answer():
    assert first("W py_utils.cc:38] TF-TRT Warning: Could not find TensorRT").cause == "unknown"


@pytest.mark.parametrize(
    ("library", "requirement"),
    [
        ("libcupti.so.11.7", '"nvidia-cuda-cupti-cu11>=11.7,<11.8"'),
        ("libcutensor.so.1", '"cutensor-cu12>=1.6,<1.8"'),
        ("libcublas.so.12", '"nvidia-cublas-cu12"'),
    ],
)
def test_a_wheel_is_pinned_where_its_later_releases_lack_the_file(library, requirement):
    assert requirement in first(lacks(library, "tool")).fix


def test_a_jax_without_a_jaxlib_of_its_number_gets_the_one_before():
    error = "RuntimeError: jaxlib version 0.4.12 is newer than and incompatible with jax version 0.4.8."
    assert '"jaxlib<=0.4.8"' in first(error).fix


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        ("ctranslate2 4.6.0\nCould not load symbol cudnnGetLibConfig. Error code 127",
         ">=4.6.3", "same release"),
        ("The procedure entry point cublasLtInit could not be located in the dynamic link library "
         "C:\\tool\\cublas64_12.dll", "PATH", "whole output"),
        ("cuDNN 8.6\nCould not locate cudnn_ops_infer64_8.dll.", "The log shows cuDNN 8.6", "Supply it"),
        ("mxnet-cu112\nOSError: libnccl.so.2: cannot open shared object file", "cudatoolkit=11.2", "cu12"),
        ("I compiled OpenCV myself\nImportError: DLL load failed while importing cv2",
         "add_dll_dir", "Uninstall"),
        ("jax==0.4.20\nXlaRuntimeError: DNN library initialization failed",
         '"nvidia-cudnn-cu12<9"', "[cuda12]"),
        ("Found CUDA version 11040, but JAX was built against version 11080", "cuda11_pip", "cuda12"),
        ("Can't find libdevice directory\nCouldn't invoke ptxas --version", "XLA_FLAGS", "PATH"),
    ],
)  # fmt: skip
def test_the_advice_follows_what_else_the_log_shows(log, said, not_said):
    fix = first(log).fix
    assert said in fix
    assert not_said not in fix
