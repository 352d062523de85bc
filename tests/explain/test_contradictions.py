"""What the log shows outranks what a message usually means."""

import re

import pytest
from support.logs import SITE, explained, first, traceback

from gpumatrix.advice.explain.commands import fit_to_setup
from gpumatrix.advice.explain.setup import LoggedEnvironment

NO_CODE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
NO_CUDA = "AssertionError: Torch not compiled with CUDA enabled"
NO_GPU = "RuntimeError: CUDA is not available"
BAD_IMAGE = "RuntimeError: Triton Error [CUDA]: device kernel image is invalid"
OLD_DRIVER = "CUDA driver version is insufficient for CUDA runtime version"
ON_WINDOWS = LoggedEnvironment(platform="windows-x86_64")


@pytest.mark.parametrize(
    ("error", "too_old", "new_enough"),
    [
        ("RuntimeError: turbo requires GPUs with sm80 or higher", "sm_75", "sm_86"),
        ("ValueError: this kernel needs compute capability 8.9, yours is lower", "sm_86", "sm_89"),
        ("RuntimeError: this operator is not supported on this GPU", "sm_89", "sm_120"),
        ("RuntimeError: the fused path only supports Hopper", "sm_89", "sm_120"),
        ("ptxas error : Feature '.bf16' requires .target sm_80 or higher", "sm_70", "sm_90"),
        ("RuntimeError: sm_86 is unsupported here", "sm_86", "sm_120"),
    ],
)
def test_a_gpu_is_too_old_only_if_it_is_older_than_the_error_asks(error, too_old, new_enough):
    assert first(error, gpu=too_old).cause == "arch-too-old"
    finding = first(error, gpu=new_enough)
    assert finding.cause == "arch-not-built"
    assert "newer GPU" not in finding.message + finding.fix


def test_a_new_gpu_may_still_have_too_little_shared_memory():
    error = "OutOfResources: out of resource: shared memory, Required: 120000, Hardware limit: 101376"
    assert "num_stages" in first(error, gpu="sm_120").fix


def test_flashinfer_blames_the_gpu_only_before_turing():
    error = "RuntimeError: FlashInfer requires GPUs with sm75 or higher"
    assert first(error, gpu="sm_70").cause == "arch-too-old"
    assert "12.9 or later" in first(error, gpu="sm_120").fix


@pytest.mark.parametrize(
    ("torch", "driver", "cause"),
    [
        ("2.5.1+cu124", "550.90.07", "arch-not-built"),
        ("2.5.1+cu124", "535.104.05", "driver-too-old"),
        ("2.2.2+cu118", "520.61.05", "driver-too-old"),
    ],
)
def test_a_driver_that_suffices_is_not_the_first_suspect(torch, driver, cause):
    assert first(f"torch=={torch}\n{BAD_IMAGE}", driver=driver).cause == cause


def test_causes_that_are_ruled_out_are_not_listed():
    error = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"
    assert "driver-too-old" in first(error).message
    assert "driver-too-old" not in first(error, driver="580.65.06").message


def test_a_kepler_gpu_is_not_given_a_driver_that_dropped_it():
    fix = first("The NVIDIA driver on your system is too old (found version 10020).", gpu="sm_37").fix
    assert "R470" in fix
    assert "525" not in fix


def test_a_cuda_build_of_torch_is_not_taken_for_a_cpu_build():
    fix = first(f"torch==2.5.1+cu124\n{NO_GPU}", driver="560.35.03").fix
    assert fix.startswith("Keep torch")
    assert "may have run with another" in first(f"torch==2.5.1+cu124\n{NO_CUDA}").message


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ("My laptop is a MacBook Air M2", "macOS has no CUDA"),
        ("card: RX 6600", "AMD"),
        ("Jetson Nano", "JetPack"),
    ],
)
@pytest.mark.parametrize("error", [NO_CUDA, NO_GPU, OLD_DRIVER])
def test_other_machines_get_no_desktop_driver_or_build(machine, words, error):
    fix = first(f"{error}\n{machine}").fix
    assert words in fix
    assert "torch-backend" not in fix


@pytest.mark.parametrize("aside", ["It works on my MacBook M2", "From my Mac M1 I log in to an RTX 3090 box"])
def test_a_mac_on_which_it_did_not_fail_does_not_count(aside):
    assert explained(f"{NO_CUDA}\n{aside}").setup.platform is None


def test_the_reason_beside_a_status_code_gives_the_cause():
    assert first("cudaErrorNotSupported").cause == "arch-too-old"
    assert first("cudaErrorNotSupported: you may have an outdated driver").cause == "driver-too-old"


def test_a_fix_covers_the_next_likeliest_cause():
    assert "Failing that, update the driver" in first("RuntimeError: CUDA error: operation not supported").fix


def test_the_command_that_an_error_asks_for_comes_first():
    fix = first("RuntimeError: the kettle is cold, try 'pip install -U kettle>=2' first").fix
    assert fix.startswith('The error itself asks for `pip install -U "kettle>=2"`')


@pytest.mark.parametrize("command", ["kettle; reboot", "-i https://example.org kettle", "torch"])
def test_other_commands_of_a_log_are_not_repeated(command):
    assert "asks for" not in first(f"RuntimeError: the kettle is cold, try 'pip install {command}' first").fix


def test_a_missing_symbol_has_two_causes_unless_the_log_shows_wsl():
    error = "CUDA error: named symbol not found"
    assert "does not settle" in first(error).message
    assert first(f"{error}\nin a container under WSL2").cause == "gpu-not-visible"


@pytest.mark.parametrize("versions", ["7102 (compatibility version 7100)", "7.1.2"])
def test_cudnn_7_is_not_sought_in_wheels(versions):
    fix = first(f"Loaded runtime CuDNN library: {versions} but source was compiled with: 7.4.1.").fix
    assert "cuDNN 7.4 or a later 7.x" in fix
    assert "pip" not in fix
    assert "unset" not in fix


def test_a_program_that_brings_no_cuda_keeps_its_library_path():
    error = "CUBLAS_STATUS_INVALID_VALUE"
    assert "unset LD_LIBRARY_PATH" in first(f"RuntimeError: {error}").fix
    assert "unset" not in first(f"E tensorflow/stream_executor/cuda/cuda_blas.cc:1] {error}").fix


def test_cupy_is_not_cured_with_torch():
    error = "cupy.cuda.compiler.CompileException: nvrtc: error: invalid value for --gpu-architecture (-arch)"
    assert "torch" not in first(error).fix


def test_windows_gets_its_own_driver_and_no_further_steps_for_linux():
    assert "CUDA 12 needs 528.33" in first(OLD_DRIVER, environment=ON_WINDOWS).fix
    busy = "CUDA error: all CUDA-capable devices are busy or unavailable"
    assert "sudo" in first(busy).fix
    assert "sudo" not in first(busy, environment=ON_WINDOWS).fix


def test_an_exact_pin_without_a_wheel_for_the_python_says_so():
    fix = "Run `uv pip install --torch-backend cu124 torch==2.6.0+cu124`."
    assert "no wheel for 3.8" in fit_to_setup(fix, LoggedEnvironment(python="3.8"))
    assert fit_to_setup(fix, LoggedEnvironment(python="3.11")) == fix


def test_the_reasons_of_other_kernels_are_no_second_finding():
    log = (
        "NotImplementedError: No operator found for `memory_efficient_attention_forward` with inputs:\n"
        "xFormers wasn't build with CUDA support\n"
        "requires device with capability > (9, 0) but your GPU has capability (8, 9) (too old)"
    )
    assert {finding.cause for finding in explained(log).findings} == {"abi-mismatch"}


def test_the_library_that_torch_was_opening_names_the_package():
    log = (
        "OSError: libcudart.so.12: cannot open shared object file: No such file or directory\n"
        "OSError: Could not load this library: env/torchaudio/lib/libtorchaudio.so"
    )
    assert "Install the torchaudio that belongs to your torch" in first(log).fix


@pytest.mark.parametrize("gpu", ["sm_61", "sm_86", "sm_120"])
@pytest.mark.parametrize("torch", ["1.12.1+cu102", "2.4.1+cu121", "2.9.1+cu130"])
def test_the_suggestion_has_cuda_on_any_system_and_agrees_with_the_fix(gpu, torch):
    answer = explained(f"torch=={torch}\n{NO_CODE}", gpu=gpu)
    if answer.suggestion:
        (pin,) = re.findall(r" (torch==\S+)", answer.suggestion.command)
        assert "+cu" in pin
        assert pin in answer.suggestion.pins
        assert "torch==" not in answer.findings[0].fix or pin in answer.findings[0].fix


def test_a_torch_that_ran_is_not_said_never_to_have_been_built():
    log = "torch==2.5.1+cu121\nPython version: 3.8.10\n" + traceback(NO_CODE, f"{SITE}/torch/a.py")
    assert "no-such-build" not in {finding.cause for finding in explained(log, gpu="sm_120").findings}


def test_a_cpu_build_explains_a_complaint_about_bfloat16():
    assert first("torch 2.3.0+cpu\nValueError: Your setup doesn't support bf16/gpu.").cause == "cpu-build"


def test_a_pair_has_cuda_on_any_system():
    fix = first(
        "xFormers can't load C++/CUDA extensions.\nPyTorch 2.1.0 with CUDA 1201 (you have 2.1.0+cpu)"
    ).fix
    assert re.search(r" torch==[\d.]+\+cu", fix)


def test_a_library_that_every_cuda_has_is_not_dated():
    finding = first("ImportError: libnccl.so.2: cannot open shared object file: No such file or directory")
    assert "belongs to" not in finding.message
    assert "Reinstall torch" in finding.fix


def test_numpy_2_is_not_blamed_on_a_python_that_has_none():
    assert "-U numpy" in first("Python version: 3.8.10\nRuntimeError: Numpy is not available").fix


def test_tensorflows_contrib_is_not_sought_in_its_compatibility_module():
    assert (
        "compat.v1 as tf" not in first("AttributeError: module 'tensorflow' has no attribute 'contrib'").fix
    )


def test_a_driver_is_cleared_only_for_the_cuda_that_it_was_held_against():
    log = f"Loading /root/.cache/torch_extensions/py310_cu121/op.so\n{BAD_IMAGE}"

    assert "new enough for torch's CUDA 12.1" in first(log, driver="535.104.05").message


@pytest.mark.parametrize(("gpu", "is_amd"), [(None, True), ("sm_86", False)])
def test_a_read_environment_keeps_the_logs_amd_gpu_unless_it_has_one_of_nvidias(gpu, is_amd):
    environment = LoggedEnvironment(gpu=gpu, platform="linux-x86_64", packages={"torch": "2.5.1+cpu"})

    fix = first(f"GPU: Radeon RX 6800\n{NO_CUDA}", environment=environment).fix

    assert ("ROCm" in fix) is is_amd
    assert ("--torch-backend cu" in fix) is not is_amd


def test_a_read_environment_keeps_the_logs_jetson():
    environment = LoggedEnvironment(platform="linux-aarch64", packages={"torch": "2.5.1+cpu"})

    assert explained(f"Jetson Orin, JetPack 6\n{NO_CUDA}", environment=environment).setup.jetson
