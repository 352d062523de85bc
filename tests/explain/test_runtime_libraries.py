"""A fix for a CUDA library or a driver has to suit the program and the machine in the log."""

import pytest
from support.logs import SITE, first, traceback

ABSENT = "cannot open shared object file: No such file or directory"
NEW_PTX = "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."


def lacks(library, package):
    return traceback(f"ImportError: {library}: {ABSENT}", f"{SITE}/{package}/core.py")


def provider_lacks(library):
    return f"Failed to load library libonnxruntime_providers_cuda.so with error: {library}: {ABSENT}"


@pytest.mark.parametrize(
    ("library", "machine", "reason"),
    [
        ("libcudart.so.13", {"driver": "550.54.14"}, "driver 550.54.14 is too old for CUDA 13"),
        ("libcudart.so.13", {"gpu": "sm_61"}, "CUDA 13 has dropped sm_61"),
        ("libcudart.so.11.0", {"gpu": "sm_120"}, "CUDA 11 is older than sm_120"),
    ],
)
def test_a_library_that_cannot_run_there_is_not_supplied(library, machine, reason):
    assert 'pip install "nvidia-cuda-runtime' in first(lacks(library, "tool")).fix
    finding = first(lacks(library, "tool"), **machine)
    assert reason in finding.message
    assert "nvidia-cuda-runtime" not in finding.fix


def test_an_old_toolkit_is_offered_only_where_it_exists_and_suits_the_gpu():
    assert "cudatoolkit=10.0 cudnn=7" in first(lacks("libcublas.so.10.0", "tensorflow"), gpu="sm_75").fix
    assert "cudatoolkit" not in first(lacks("libcublas.so.10.0", "tensorflow"), gpu="sm_86").fix
    assert "conda" not in first(lacks("libcublas.so.9.0", "tensorflow")).fix


def test_onnxruntime_gets_all_of_its_libraries_and_not_the_first():
    fix = first(provider_lacks("libcublasLt.so.12")).fix
    assert "onnxruntime-gpu[cuda,cudnn]>=1.21,<1.27" in fix
    assert "nvidia-cublas" not in fix
    assert ">=1.27" not in first(provider_lacks("libcublasLt.so.12"), driver="550.54.14").fix


@pytest.mark.parametrize(
    "log",
    [
        f"ai.onnxruntime.OrtException: {provider_lacks('libcublas.so.12')}",
        f"./server: error while loading shared libraries: libcudart.so.12: {ABSENT}",
        "RuntimeError: Library cublas64_12.dll is not found\n[12] Failed to execute script 'main'",
    ],
)
def test_pip_is_not_advised_for_a_program_without_an_environment(log):
    fix = first(log).fix
    assert "NVIDIA's CUDA 12" in fix
    assert "pip" not in fix


def test_a_dll_that_python_opens_is_not_put_on_path():
    fix = first("FileNotFoundError: Could not find module 'cufft64_11.dll' (or one of its dependencies)").fix
    assert "os.add_dll_directory" in fix
    assert "PATH" not in fix


def test_cupy_is_named_for_the_library_that_it_lacks():
    finding = first(lacks("libcublas.so.11", "cupy"))
    assert "cupy-cuda12x" not in finding.message
    assert "uninstall -y cupy-cuda11x && pip install cupy-cuda12x" in finding.fix


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("Error: cudnn ops64_9.dll is not found", "nvidia-cudnn-cu12==9.*"),
        (
            "dynamic library (cublas64_118.dll;cublas64_11.dll) that Paddle depends on "
            "is not configured correctly",
            "nvidia-cublas-cu11",
        ),
        (f"OSError: libcublas.so: {ABSENT}", "ln -s"),
        (f"whisper: libcudnn_ops_infer.so.8: {ABSENT}", '"ctranslate2>=4.6.3"` needs no cuDNN'),
        (f"ImportError: libcudnn.so.9: {ABSENT}", "Reinstall torch"),
        ("DNN module was not built with CUDA backend; switching to CPU", "-DWITH_CUDA=ON"),
        ("ggml_cuda_mul_mat\nCUDA error: the resource allocation failed", "nvidia-smi"),
        (
            "[TRT] [E] Error Code 9: Target GPU SM 120 is not supported by this TensorRT release.",
            "10.8 or later",
        ),
        (
            "RuntimeError: CUDA failed with error CUDA driver version is insufficient for CUDA runtime",
            "3.24.0",
        ),
        ("RuntimeError: CUDA failed with error initialization error", "`spawn`"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH", "for the whole system"),
        ("Floating point exception (core dumped)", "On an H20"),
        (f"ImportError: libnvinfer.so.10: {ABSENT}", "tensorrt-cu12==10.*"),
        (
            "FileNotFoundError: Could not find: nvinfer.dll. Is it on your PATH?",
            "lib folder of TensorRT on PATH",
        ),
        ("nvrtc: error: failed to open libnvrtc-builtins.so.11.1.", "CUDA 11.1's NVRTC"),
        (
            "RuntimeError: parallel_for failed: cudaErrorNoKernelImageForDevice: no kernel image",
            "ctranslate2",
        ),
    ],
)
def test_the_fix_is_specific(log, words):
    assert words in first(log).fix


def test_the_fault_of_the_h20_is_not_blamed_on_another_gpu():
    assert "cublas" not in first("Floating point exception (core dumped)", gpu="sm_86").fix


def test_ptx_asks_for_a_later_driver_than_the_one_that_refused_it():
    finding = first(NEW_PTX, driver="570.133.20")
    assert "CUDA 12.8 or older" in finding.message
    assert "(575 for CUDA 12.9," in finding.fix
    assert "570" not in finding.fix


def test_the_versions_of_ptx_give_both_toolkits():
    fix = first(
        "ptxas application ptx input, line 9; fatal : Unsupported .version 8.4; current version is '8.2'"
    ).fix
    assert "550 for CUDA 12.4" in fix
    assert "CUDA 12.2 or older" in fix


@pytest.mark.parametrize(
    "error",
    [
        "CUDNN_STATUS_EXECUTION_FAILED",
        "CUBLAS_STATUS_INVALID_VALUE",
        "device kernel image is invalid",
        "no kernel image is available",
        "invalid device function",
        "undefined symbol: cublasLtCreate",
        "CUDA is not available",
    ],
)
@pytest.mark.parametrize("package", ["paddle", "onnxruntime", "tensorflow", "cupy", "darknet"])
def test_other_frameworks_hear_nothing_of_torch(package, error):
    assert "torch" not in first(traceback(f"RuntimeError: {error}", f"{SITE}/{package}/core.py")).fix.lower()


def test_a_gpu_that_a_library_has_dropped_does_not_get_the_newest_build():
    assert "CUDA 12.6" in first("RuntimeError: cuDNN error: CUDNN_STATUS_ARCH_MISMATCH").fix


def test_tensorrt_is_asked_for_in_the_major_that_is_missing():
    fix = first(f"ImportError: libnvinfer.so.8: {ABSENT}").fix
    assert "TensorRT 8" in fix
    assert "10" not in fix


def test_of_several_missing_libraries_the_first_gives_the_cuda():
    lines = [
        f"W tensorflow: Could not load dynamic library '{dll}'; dlerror: {dll} not found"
        for dll in ("cublas64_10.dll", "cufft64_10.dll")
    ]
    assert "cudatoolkit=10.1" in first("\n".join(lines)).fix


@pytest.mark.parametrize(
    ("version", "gpu", "words"),
    [
        ("2.3.1", "sm_75", "cudatoolkit=10.1 cudnn=7.6"),
        ("2.3.1", "sm_86", "Upgrade TensorFlow"),
        ("2.14.1", "sm_86", "cudatoolkit=11.8"),
        ("2.16.1", "sm_86", "tensorflow[and-cuda]==2.16.*"),
    ],
)
def test_tensorflow_gets_the_libraries_of_its_release(version, gpu, words):
    assert (
        words
        in first(f"tensorflow=={version}\nW gpu_device.cc:1] Cannot dlopen some GPU libraries.", gpu=gpu).fix
    )


@pytest.mark.parametrize("machine", [{"driver": "410.72"}, {}])
def test_a_gpu_that_ends_at_r470_is_offered_no_later_driver(machine):
    fix = first(
        "Error: CUDA driver version is insufficient for CUDA runtime version", gpu="sm_37", **machine
    ).fix
    assert "R470" in fix
    assert "525" not in fix
    assert ("CUDA 10.0 or older" in fix) == bool(machine)


@pytest.mark.parametrize(
    "error",
    [
        "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
        "RuntimeError: Found no NVIDIA driver on your system.",
        "RuntimeError: CUDA driver initialization failed",
        "Failed to initialize NVML: Driver/library version mismatch",
    ],
)
def test_wsl_is_not_told_to_install_or_reload_a_linux_driver(error):
    fix = first(f"Platform: Linux-5.15.153.1-microsoft-standard-WSL2\n{error}").fix
    assert "wsl --update" in fix
    assert "sudo" not in fix
    assert "wsl --update" not in first(f"On Windows you should try WSL 2.\n{error}").fix


@pytest.mark.parametrize(
    ("engine", "option"), [("docker", "--gpus all"), ("apptainer", "--nv"), ("podman", "--device")]
)
def test_the_gpu_is_passed_in_with_the_engines_own_option(engine, option):
    assert (
        f"`{option}"
        in first(f"$ {engine} run image\nRuntimeError: Found no NVIDIA driver on your system.").fix
    )


@pytest.mark.parametrize(
    "log",
    [
        "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0",
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12080).",
        f"Driver Version: 575.57.08\n{NEW_PTX}",
    ],
)
def test_no_driver_is_advised_for_a_cuda_that_has_dropped_the_gpu(log):
    assert "580" in first(log, gpu="sm_86").fix
    assert "a later driver would not help" in first(log, gpu="sm_61").fix


def test_a_gpu_before_turing_gets_a_cudnn_that_still_covers_it():
    assert "nvidia-cudnn-cu12>=9,<9.11" in first("Could not locate cudnn_ops64_9.dll", gpu="sm_61").fix
    assert "nvidia-cudnn-cu12>=9,<9.11" in first(provider_lacks("libcublasLt.so.12"), gpu="sm_61").fix


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.", "power supply"),
        ("Failed to initialize NVML: Insufficient Permissions", "Join the group"),
        ("Error: Call to cuInit results in CUDA_ERROR_OUT_OF_MEMORY", "CUDA_VISIBLE_DEVICES"),
        ("No devices were found", "open variant"),
        (f"ImportError: libnvcuvid.so.1: {ABSENT}", "NVIDIA_DRIVER_CAPABILITIES"),
    ],
)
def test_a_fault_of_the_machine_has_its_own_fix(log, words):
    assert words in first(log).fix
