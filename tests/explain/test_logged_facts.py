"""Advice goes by the versions and names that the log shows, and invents none."""

import pytest
from support.logs import SITE, answer, traceback

from gpumatrix.cli.main import main

OLD_GPU = "Quadro P4000 with CUDA capability sm_61 is not compatible with the current PyTorch installation."
SYMBOL = ".cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN2at6Tensor4sizeEl"
NO_TORCH = "ERROR: Could not find a version that satisfies the requirement torch{} (from versions: none)"
INDEX = "Looking in indexes: https://example.org/whl/{}\n"
PACKS = "/usr/include/c++/{}/tuple:12:3: error: parameter packs not expanded with '...':"
NO_NAME = "AttributeError: module 'jaxlib.xla_client' has no attribute 'thing'"
JAX = "\njax:    0.4.33\njaxlib: 0.4.33"


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        (OLD_GPU, "keep your release of torch and take its build for 12.6", "already"),
        (" * **Operating system:** OS X 14\n" + NO_TORCH.format(""), "Python 3.12", "+cu"),
        (f"- torch       2.5.1\nImportError: {SITE}/flash_attn_2_cuda{SYMBOL}",
         "flash-attn==2.7.4.post1", "2.5.8"),
        ("no GPU for this service: cuInit(0) returned 100", "nvidia-smi", "2>&1"),
        (f"torch 2.8.0+cu128\n{OLD_GPU}", "torch==2.8.0+cu126", "VERSION"),
        ("Driver Version: 352.39\nCUDA driver version is insufficient for CUDA runtime version",
         "Driver 352.39 is older than", "9.1"),
        (f"ImportError: {SITE}/_fast_ops{SYMBOL}", "the project that _fast_ops comes from", "fast-ops"),
        (f"ImportError: {SITE}/knn_cuda{SYMBOL}", "delete build/", "knn-cuda"),
        (f"ImportError: {SITE}/_torch_sox{SYMBOL}", "torchaudio", "-sox"),
        ("ModuleNotFoundError: No module named '_fast_ops'", "inner module", "-fast-ops"),
        (PACKS.format(7), "a gcc older than 7", "gcc 10"),
        (PACKS.format(11), "gcc-10", "older than"),
        (INDEX.format("cu122") + NO_TORCH.format("==2.3.1"), "torch==2.3.1+cu121", "uv venv"),
        (INDEX.format("cu125") + NO_TORCH.format(""), "cu124 in place of cu125", "64-bit"),
        (INDEX.format("cu190") + NO_TORCH.format(""), "Check that PyTorch has", "never built"),
        (INDEX.format("cu121") + NO_TORCH.format("==2.3.1"), "64-bit", "never built"),
        ("It fails on Python 3.12.1\n" + NO_TORCH.format(""), "--python 3.11", "--python 3.12"),
        (traceback(NO_NAME, f"{SITE}/jax_plugins/xla_cuda12/__init__.py") + JAX,
         "jax[cuda12]==0.4.33", "If they differ"),
        (NO_NAME + JAX, "both 0.4.33", "If they differ"),
        ("torch 1.5.0+cu101\ntorchvision 0.6.0\nRuntimeError: No such operator torchvision::nms",
         "--force-reinstall --no-deps torchvision==0.6.0+cu101", "uv pip"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_80'", "7.5 at most", "8.0+PTX"),
        ("nvcc fatal : Unsupported gpu architecture 'compute_120'", "9.0 at most", "8.0+PTX"),
        ("ValueError: Unknown CUDA arch (8.6) or GPU not supported", "8.0+PTX", "8.6+PTX"),
        ("AttributeError: module 'torch' has no attribute 'float8_e5m2'", "from 2.1 on", "from 2.2"),
        ("NansException: A tensor with all NaNs was produced in Unet.", "`--no-half`", "--no-half-vae"),
    ],
)  # fmt: skip
def test_advice_agrees_with_the_log(log, said, not_said):
    text = answer(log)
    assert said in text
    assert not_said not in text


def test_a_fix_is_printed_once(tmp_path, capsys):
    log = tmp_path / "log"
    log.write_text(
        f"RuntimeError: CUDA error: no kernel image is available for execution on the device\n{OLD_GPU}\n"
    )
    main(["explain", str(log)])
    output = capsys.readouterr().out
    assert output.count("keep your release") == 1
    assert "Fix: As above." in output
