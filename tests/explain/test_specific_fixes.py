"""A fix uses the facts that the log gives, and claims none that it does not."""

import pytest
from support.logs import SITE, explained, first, traceback

HOPPER_KERNEL = "CUDA error (third_party/hopper/flash_fwd_launch_template.h:90): invalid argument"
INSUFFICIENT = "CUDA driver version is insufficient for CUDA runtime version"
NO_CODE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
NO_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
NO_PROVIDER = "[W:onnxruntime:Default] Failed to create CUDAExecutionProvider."
OLD_ABI = "undefined symbol: _ZN3c106detail4FailERKSs"
NEW_ABI = "undefined symbol: _ZN3c106detail4FailERKNSt7__cxx1112basic_stringIcEE"


@pytest.mark.parametrize(
    "line",
    [
        "Torch version: 2.7.0 cu128",
        "pytorch 2.7.0 (cu128)",
        "torch: 2.7.0-cu128",
        "PyTorch version          : 2.7.0+cu128",
        "- 2.7.0+cu128",
    ],
)
def test_a_build_is_read_however_it_is_written(line):
    assert explained(line).setup.packages == {"torch": "2.7.0+cu128"}


@pytest.mark.parametrize(
    ("line", "gpu", "driver"),
    [
        ("the gpu is a 3090, and my driver is 535.104.05", "sm_86", "535.104.05"),
        ("on a 2080ti with drivers v551.23", "sm_75", "551.23"),
        ("GPU 4090 MiB free", None, None),
        ("gpu: 3060.5 tokens per second", None, None),
    ],
)
def test_a_machine_is_read_from_prose(line, gpu, driver):
    setup = explained(line).setup
    assert (setup.gpu, setup.driver) == (gpu, driver)


@pytest.mark.parametrize("torch", ["Torch version: 2.7.0", "torch==2.7.0", "I have torch 2.7.0"])
def test_a_build_that_the_log_does_not_establish_is_not_judged(torch):
    answer = explained(f"{HOPPER_KERNEL}\n{torch}", gpu="sm_120")
    assert (len(answer.findings), answer.check, answer.suggestion) == (1, None, None)


def test_what_is_wrong_with_every_build_of_a_release_is_said_of_the_release():
    answer = explained("Torch version: 2.4.1", gpu="sm_120")
    assert answer.check == "incompatible"
    assert "torch 2.4.1 has no code" in answer.findings[0].message


def test_a_build_that_pip_lists_is_judged():
    assert explained("torch          2.7.0", gpu="sm_120").check == "incompatible"


def test_a_mismatch_that_was_accepted_is_no_finding():
    log = (
        "Installed CUDA version 12.1 does not match the version torch was compiled with 12.4 but since the "
        "APIs are compatible, accepting this combination\nop.cu:3:10: fatal error: cusparse.h: No such file"
    )
    findings = explained(log).findings
    assert "headers" in findings[0].message
    assert not any("DS_SKIP" in finding.fix for finding in findings)


@pytest.mark.parametrize(
    ("log", "cause", "start"),
    [
        (f"CUDA failed with error {INSUFFICIENT}\nDriver Version: 550.90", "gpu-not-visible", "In a cont"),
        (f"{INSUFFICIENT}\nDriver Version: 550.90\ntorch==2.6.0+cu124", "gpu-not-visible", "In a cont"),
        (f"{INSUFFICIENT}\nDriver Version: 550.90\ntorch==2.9.0+cu130", "driver-too-old", "Either update"),
        (f"{INSUFFICIENT}\nDriver Version: 470.82", "driver-too-old", "Either update the driver to 525"),
    ],
)
def test_the_drivers_version_decides_whether_it_is_too_old(log, cause, start):
    finding = first(log)
    assert finding.cause == cause
    assert finding.fix.startswith(start)


@pytest.mark.parametrize(
    ("frame", "setting"),
    [
        (f"{SITE}/vllm/worker/runner.py", "--max-num-seqs"),
        (f"{SITE}/sglang/srt/runner.py", "--mem-fraction-static"),
        (f"{SITE}/transformers/trainer.py", "per_device_train_batch_size"),
        (f"{SITE}/diffusers/pipelines/flux.py", "enable_model_cpu_offload"),
        ("/srv/ComfyUI/comfy/samplers.py", "--lowvram"),
        ("/srv/stable-diffusion-webui/modules/processing.py", "--medvram"),
        ("/srv/app/train.py", "Lower the batch size, resolution"),
    ],
)
def test_lack_of_memory_names_the_programs_own_settings(frame, setting):
    assert setting in first(traceback(NO_MEMORY, frame, f"{SITE}/torch/nn/functional.py")).fix


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory", "XLA_PYTHON_CLIENT_MEM_FRACTION"),
        ("tensorflow.errors.ResourceExhaustedError: OOM when allocating tensor", "ALLOW_GROWTH"),
        ("onnxruntime: Failed to allocate memory for requested buffer of size 64", "threads or sessions"),
        ("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.", "Raise --mem"),
        ("ValueError: Free memory on startup is less than desired GPU memory utilization", "lower --gpu-mem"),
        (f"{NO_PROVIDER}\ntorch==2.2.2+cu121", "torch==2.4.1+cu121"),
        (f"{NO_PROVIDER}\ntorch==2.2.2+cu118", "onnxruntime-gpu<1.19"),
        (f"{NO_PROVIDER}\ntorch==2.6.0+cu124", "onnxruntime-gpu>=1.19,<1.27"),
        ("Could not locate cudnn_ops64_9.dll\ntorch==2.2.2+cu121", "torch==2.4.1+cu121"),
        ("ModuleNotFoundError: No module named 'triton'\ntorch==2.7.1+cu128", '"triton==3.3.*"'),
        ("ImportError: No module named 'triton'\ntorch==2.8.0\nOS: Windows", '"triton-windows==3.4.*"'),
        ("RuntimeError: Triton only supports CUDA 10.0 or higher, but got CUDA version: 12.9", "triton 3.3"),
        (f"{SITE}/flash_attn_2_cuda.abi3.so: {OLD_ABI}\ntorch==2.8.0+cu128", "flash-attn==2.8.3"),
        (f"{SITE}/vllm/_C.abi3.so: {NEW_ABI}\nvllm==0.11.0\ntorch==2.7.1", "is built for torch 2.8.0"),
        (f"ImportError: /src/fastops/_C.so: {OLD_ABI}", "In fastops's source folder"),
        (f"{SITE}/fastops/_C.so: {NEW_ABI}\ntorch==2.10.0.dev20251001+cu128", "is a nightly"),
        ("ValueError: Unknown CUDA arch (9.0) or GPU not supported", "a torch that knows sm_90"),
        ("PyTorch and torchaudio were compiled with different CUDA. PyTorch has CUDA version 12.1", "cu121"),
        ("TypeError: can't convert cuda:1 device type tensor to numpy.", ".cpu().numpy()"),
        ("ERROR: No matching distribution found for torch==2.0.1+cu118", "64-bit Python 3.11"),
        ("ERROR: No matching distribution found for onnxruntime-gpu==1.15.1", "64-bit Python 3.11"),
        (f"{NO_CODE}\nGPU 0: Tesla K40m", "No current wheel of torch covers sm_35"),
        ("bitsandbytes was compiled without GPU support.", "pip install -U bitsandbytes"),
        ("modprobe: ERROR: could not insert 'nvidia': Key was rejected by service", "Secure Boot"),
    ],
)
def test_the_fix_is_built_from_the_logs_facts(log, words):
    assert words in first(log).fix


@pytest.mark.parametrize(
    ("symbol", "torch", "words"),
    [
        (OLD_ABI, "2.7.1+cu126", "old C++ ABI"),
        (NEW_ABI, "2.5.1+cu124", "C++11 ABI"),
        (OLD_ABI, "2.5.1+cu124", None),
        (NEW_ABI, "2.6.0+cu126", None),
    ],
)
def test_the_abi_of_a_symbol_is_named_only_where_torch_has_the_other(symbol, torch, words):
    message = first(f"ImportError: {SITE}/fastops/_C.so: {symbol}\ntorch=={torch}").message
    assert words in message if words else "ABI" not in message


@pytest.mark.parametrize(
    ("machine", "words"),
    [("Python 3.12.4", "with cp312 in its name"), ("OS: Windows 11", "for Windows"), ("", "Python 3.9")],
)
def test_a_refused_wheel_is_read_by_its_tags(machine, words):
    error = "ERROR: fast_ops-1.2+cu12-cp39-cp39-linux_x86_64.whl is not a supported wheel on this platform."
    finding = first(f"{machine}\n{error}")
    assert "fast-ops is for Python 3.9 on Linux" in finding.message
    assert words in finding.fix


def test_cublas_that_cannot_allocate_in_torch_names_memory_and_then_an_index():
    finding = first(
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    )
    assert finding.cause == "unknown"
    assert finding.fix.index("nearly full") < finding.fix.index("maximum length")


def test_a_build_that_is_dropping_the_gpu_is_not_kept():
    fix = first(f"{NO_CODE}\ntorch==2.8.0+cu128\nOS: Windows 10", gpu="sm_61").fix
    assert "torch==2.8.0+cu126" in fix


def test_a_demand_for_cuda_is_not_one_for_a_package():
    assert "pip install" not in first("ImportError: requires torch version with CUDA 12.1 or higher").fix


def test_a_loosely_worded_warning_does_not_displace_an_error():
    log = "error: libdevice not found at ./libdevice.10.bc\nW tensorflow/op.cc:9] JIT compilation failed."
    assert [finding.cause for finding in explained(log).findings] == ["library-missing"]


def test_linux_paths_outweigh_the_name_of_the_hosts_system():
    log = "OS: Windows 11\n" + traceback("ModuleNotFoundError: No module named 'triton'", f"{SITE}/ops/a.py")
    assert "triton-windows" not in first(log).fix
