"""A fix names a package or a program only where the log shows that it is involved."""

import pytest
from support.logs import answer

NO_GPU = "RuntimeError: No CUDA GPUs are available"
NO_WHEELS = (
    "uv pip install torchaudio --index-url https://mirror.test/whl/cu118\n"
    "Because {} no wheels with a matching Python ABI tag (e.g., `cp314`) and you require it, we can conclude"
)
NO_KERNEL = "No OpKernel was registered to support Op 'CudnnRNN' with these attrs. Registered devices: "


@pytest.mark.parametrize(
    ("log", "stranger"),
    [
        ("dgl._ffi.base.DGLError: Device API gpu is not enabled.", "mxnet"),
        ("TVMError: Check failed: allow_missing: Device API gpu is not enabled.", "dgl"),
        ("AttributeError: 'Archive' object has no attribute 'getsize'", "Pillow"),
        ("AttributeError: 'Namespace' object has no attribute 'max_batch_size'", "TensorRT"),
        ("ValueError: Unknown model architecture: resnet19", "llama"),
        (NO_KERNEL + "[CPU, GPU]", "TensorFlow has none"),
        (NO_GPU, "Slurm"),
        (f"(pid=7) vllm: {NO_GPU}", "Ray"),
    ],
)
def test_a_package_that_the_log_does_not_show_is_not_named(log, stranger):
    assert stranger not in answer(log)


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("dgl._ffi.base.DGLError: Device API cuda is not enabled.", "Uninstall dgl"),
        ("mxnet.base.MXNetError: src/storage.cc:1: GPU is not enabled", "Uninstall mxnet"),
        ("AttributeError: 'FreeTypeFont' object has no attribute 'getsize'", "Pillow"),
        ("AttributeError: 'tensorrt.Builder' object has no attribute 'max_batch_size'", "TensorRT 8"),
        (NO_WHEELS.format("all versions of torchaudio have"), "no torchaudio for Python 3.14"),
        (NO_KERNEL + "[CPU, XLA_CPU]", "tensorflow-gpu"),
        (f"ray::train() (pid=7, ip=10.0.0.1)\n{NO_GPU}", "num_gpus=1"),
        (f"{NO_GPU}\nsrun: error: node3: task 0: Exited with exit code 1", "--gres=gpu:1"),
        ("slurmstepd: error: Detected 2 oom-kill event(s) in StepId=4.0", "`--mem`"),
        ("uv run main.py\nAssertionError: Torch not compiled with CUDA enabled", "--no-sync"),
        ("RuntimeError: 'lengths' argument should be a 1D CPU int64 tensor", "lengths.cpu()"),
    ],
)
def test_what_the_log_shows_chooses_the_fix(log, words):
    assert words in answer(log)
