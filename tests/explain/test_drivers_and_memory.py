"""Advice on drivers, hidden GPUs and memory holds for old releases too, and goes by the log's numbers."""

import pytest
from support.logs import answer

INSUFFICIENT = "CUDA driver version is insufficient for CUDA runtime version"
TOO_OLD = "AssertionError: The NVIDIA driver on your system is too old (found version {})."
IMAGE = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>={}"
NO_MEMORY = (
    "RuntimeError: CUDA out of memory. Tried to allocate 64.00 MiB (GPU 0; 12.00 GiB total capacity; "
    "{} GiB already allocated; {} free; {})"
)
FRAGMENTED = NO_MEMORY.format(7, "20.00 MiB", "11.50 GiB reserved in total by PyTorch")


def assert_advice(log: str, said: str, not_said: str) -> None:
    text = answer(log)
    assert said in text
    assert not_said not in text


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        (f"Driver Version: 367.57\nI use CUDA 9.0 here\n{INSUFFICIENT}", "384.81", "525"),
        (f"Driver Version: 384.111\n{INSUFFICIENT}", "CUDA 9.0 or older", "525"),
        (f"Driver Version: 440.64\ntorch 1.4.0+cu100\n{INSUFFICIENT}", "does not reach it", "too old"),
        (f"Driver Version: 470.57\ndocker run nvidia/cuda:11.3.1-base\n{INSUFFICIENT}", "--gpus all", "525"),
        (f"Driver Version: 460.91\n{INSUFFICIENT}", "a build for CUDA 11", "torch"),
        (f"Driver Version: 566.14\nC:\\work\\main.cu: {INSUFFICIENT}", "580", "container"),
        ("Driver Version: 418.67\ncudaGetDeviceCount returned 35", "CUDA 10.1 or older", "525"),
        (
            f"Driver Version: 390.116\nI use CUDA 8.0 here\n{INSUFFICIENT}",
            "runs the log's CUDA 8.0",
            "too old",
        ),
        (f"init.cc:12 NCCL WARN Cuda failure '{INSUFFICIENT}'", "install an NCCL", "--gpus"),
        (TOO_OLD.format(9010), "CUDA 9.1 or older", "cu12"),
        (TOO_OLD.format(10010), "CUDA 10.1 or older", "525"),
        (TOO_OLD.format(12060), "580", "525"),
        (IMAGE.format("9.1"), "390.46", "None"),
        (IMAGE.format("6.5"), "Update the host's driver, or", "None"),
        ("Driver Version: 550.54.14\n" + IMAGE.format("12.1"), "has that", "is older"),
        ("pynvml.NVMLError_FunctionNotFound: Function Not Found", "nvidia-ml-py", "-lcuda"),
    ],
)
def test_advice_on_the_driver_fits_the_versions(log, said, not_said):
    assert_advice(log, said, not_said)


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        ("In Colab\nNVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
         "Change runtime type", "dkms"),
        ("failed call to cuInit: UNKNOWN ERROR (303)", "library was not found", "rmmod"),
        ("cuda runtime error (3) : initialization error at THCGeneral.cpp:50", "spawn", "rmmod"),
        ("0/5 nodes are available: 5 Insufficient nvidia.com/gpu.", "device plugin", "torch"),
        ("Operation was explicitly assigned to /device:GPU:2 but available devices are [ /device:GPU:0 ]",
         "device index", "and-cuda"),
        ("torch 2.4.0+cu121\ntorch.cuda.is_available() returns False", "CUDA_VISIBLE_DEVICES", "CPU build"),
        ("Step 4/9 : RUN pip install .\nFound no NVIDIA driver on your system.", "Dockerfile", "reboot"),
        ("Error at driver init:\nCUDA driver library cannot be found.", "library was not found", "rmmod"),
        ("nvidia-container-cli: device error: 3: unknown device", "does not have", "reboot"),
    ],
)  # fmt: skip
def test_advice_on_a_missing_gpu_fits_the_place(log, said, not_said):
    assert_advice(log, said, not_said)


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        (NO_MEMORY.format(7, "20.00 MiB", "4.50 GiB cached"), "batch size", "held outside"),
        (NO_MEMORY.format(1, "20.00 MiB", "0.10 GiB cached"), "held outside", "ALLOC_CONF"),
        (NO_MEMORY.format(1, "9.50 GiB", "1.10 GiB reserved in total"), "paging file", "held outside"),
        (f"torch 1.7.1\n{FRAGMENTED}", "batch size", "ALLOC_CONF"),
        (f"torch 1.12.1\n{FRAGMENTED}", "max_split_size_mb", "expandable"),
        ("ResourceExhaustedError: OOM when allocating tensor on /device:CPU:0 by allocator cpu",
         "main memory", "GROWTH"),
        ("MemoryError: std::bad_alloc: out_of_memory: CUDA error at: pool.hpp", "The GPU has", "main memory"),
        ("MemoryError: Error allocating 1048576 bytes of device memory", "The GPU has", "main memory"),
        ("torch.distributed.elastic.multiprocessing.api: failed (exitcode: -7)", "--shm-size", "NCCL"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "network", "NCCL"),
    ],
)  # fmt: skip
def test_advice_on_memory_and_processes_fits_the_message(log, said, not_said):
    assert_advice(log, said, not_said)


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        ("error in cuMemAlloc(&ptr, bytes): out of memory", "less at once", "no_grad"),
        ("Check failed: error == cudaSuccess (2 vs. 0)  out of memory", "batch size", "Darknet"),
        ("MemoryError: std::bad_alloc: out_of_memory: at /include/rmm/mr/pool.hpp", "CUDF_SPILL", "fp16"),
        ("Not Enough GPU memory? RESOURCE_EXHAUSTED: Out of memory while trying to allocate 40 GiB",
         "UNIFIED_MEMORY", "shapes"),
        ("Not Enough GPU memory? INTERNAL: jaxlib/gpu/a.cc:1: cudaGetErrorString symbol not found.",
         "CUDA runtime", "batch"),
        ("Unable to load cudart library /usr/lib/libcuda.so.560.35: cuda driver library init failure: 999",
         "nvidia_uvm", "not found"),
        ("$ docker compose up\nCannot load libcuda.so.1", "reservations.devices", "shared library"),
        ("WSL 2\nCall to cuInit results in CUDA_ERROR_NO_DEVICE", "NUMBA_CUDA_DRIVER", "reboot"),
        ("Cuda compilation tools, release 11.4\nthe provided PTX was compiled with an unsupported toolchain",
         "470 for CUDA 11.4", "515"),
        ("Tesla V100\nonnxruntime Fail: no kernel image is available for execution on the device",
         "onnxruntime-gpu<1.21", "RTX 50"),
    ],
)  # fmt: skip
def test_advice_fits_a_program_that_is_not_torch(log, said, not_said):
    assert_advice(log, said, not_said)
