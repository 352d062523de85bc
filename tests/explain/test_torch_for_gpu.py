"""Which torch `explain` prescribes, and what it says of kernels and features that a GPU lacks."""

import pytest
from support.logs import answer

NO_CODE = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
CPU_BUILD = "AssertionError: Torch not compiled with CUDA enabled\n"
NVRTC = "RuntimeError: nvrtc: error: invalid value for --gpu-architecture (-arch)\n"
NOT_LISTED = "GPU with CUDA capability {} is not compatible with the current PyTorch installation.\n"


@pytest.mark.parametrize(
    ("log", "torch"),
    [
        (CPU_BUILD, "2.7.1+cu128"),
        (CPU_BUILD + "GTX 1060", "2.7.1+cu126"),
        (CPU_BUILD + "Python 3.8.10, RTX 4070", "2.0.1+cu118"),
        (CPU_BUILD + "Python 3.7.9", "1.10.2+cu113"),
        (CPU_BUILD + "torch 1.12.1+cpu", "1.12.1+cu116"),
        (CPU_BUILD + "torch 2.2.2+cpu", "2.2.2+cu121"),
        (NO_CODE + "RTX 5080", "2.7.1+cu128"),
        (NO_CODE + "GTX 1060\nYour installed torch==2.12.0+cu130 does not include kernels", "2.12.0+cu126"),
        (NO_CODE + "RTX 3090, torch 1.10.0+cu102", "1.10.0+cu113"),
        (NO_CODE + "torch 2.9.0+cu128", "2.9.0+cu126"),
        (NO_CODE.replace("RuntimeError", "torch.AcceleratorError") + "GTX 1080", "2.8.0+cu126"),
        (NOT_LISTED.format("sm_90"), "2.0.1+cu118"),
        (NVRTC + "torch 2.4.1+cu124", "2.7.1+cu128"),
        ("The current PyTorch install supports CUDA capabilities sm_37 sm_50 sm_70.", "1.12.1+cu113"),
        ("The current PyTorch install supports CUDA capabilities sm_75 sm_90 sm_120.", "2.7.1+cu126"),
        ("The current PyTorch install supports CUDA capabilities sm_70 sm_90 sm_120.", "2.8.0+cu126"),
        ("UserWarning: FP16 is not supported on CPU; using FP32 instead\nRTX 5060", "2.7.1+cu128"),
        (NVRTC + "GTX 1070", "2.7.1+cu126"),
        (NVRTC + "RTX 4090, torch 2.0.1+cu117", "2.0.1+cu118"),
    ],
)
def test_torch_stays_near_the_release_of_the_log(log, torch):
    text = answer(log)
    assert f" torch=={torch} " in text
    assert text.count(" torch==") == 1


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (NO_CODE + "RTX 3090, torch 2.1.2", "Keep torch"),
        (NO_CODE + "Tesla T4", "Keep torch"),
        (NO_CODE + "RTX 5070, torch 2.9.0.dev20250801+cu128", "Keep torch"),
        (NVRTC + "torch 2.9.0+cu128", "GB10"),
        ("The minimum cuda capability supported by this library is 3.7.", "No current wheel"),
        (NO_CODE + "Jetson Orin", "JetPack"),
        (NO_CODE.strip() + " at ops/pool/pool_kernel.cu:40", "an extension's"),
        (NOT_LISTED.format("sm_87"), "JetPack"),
        (NOT_LISTED.format("sm_120") + "torch 2.8.0+cu128", "ran with another torch"),
        (CPU_BUILD + "GeForce GT 720", "keep this one"),
        (NO_CODE + "Tesla T4, torch 1.5.0", "Keep torch"),
        ("FP16 is not supported on CPU; using FP32 instead\ntorch 2.4.1+cu124", "sees no GPU"),
        (CPU_BUILD + "torch 1.2.0", "torch 1.2.0 with CUDA"),
        ("'sm_120' is not a recognized processor for this target\ntorch 2.8.0+cu128", "triton==3.4.*"),
    ],
)
def test_no_other_torch_is_prescribed_where_it_would_not_help(log, said):
    text = answer(log)
    assert said in text
    assert "torch==" not in text


def test_xformers_does_not_move_a_torch_that_the_log_does_not_give():
    assert "xformers torch==VERSION" in answer("xFormers wasn't build with CUDA support")


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        ("RuntimeError: Expected is_sm80 to be true, but got false.", "only on an A100", "newer GPU"),
        ('k.cu(9): error: no instance of overloaded function "atomicAdd"', "-arch", "bfloat16"),
        ('GTX 970\nk.cu(9): error: identifier "__hfma2" is undefined', "newer GPU", "-arch"),
        ("RTX 3060\nValueError: the target device or backend do not support efficient float16 computation",
         "on the CPU", "newer GPU"),
        (f'Tesla V100\nFile "/site-packages/flash_attn/a.py", line 3, in f\n{NO_CODE}', "sdpa", "Rebuild"),
        ('GTX 1060\nk.cu(9): error: identifier "__nanosleep" is undefined', "newer GPU", "-arch"),
        ("sglang\nValueError: type fp8e4nv not supported in this architecture.", "AWQ", "torch.compile"),
        ("ptxas error : Entry function 'k' uses too much shared data", "-arch", "num_stages"),
        ("RuntimeError: cutlassF: no kernel found to launch!", "float16", "sdp_kernel"),
        ("The minimum required Cuda capability is 3.5.", "ignores the GPU", "later TensorFlow"),
        ("Apple M2\nValueError: Your setup doesn't support bf16/gpu.", "float32", "Ampere"),
        ("No operator found for `memory_efficient_attention_forward`\ndevice=cpu (supported: {'cuda'})",
         "on the CPU", "another torch"),
    ],
)  # fmt: skip
def test_a_missing_feature_is_read_from_the_message(log, said, not_said):
    text = answer(log)
    assert said in text
    assert not_said not in text


def test_an_early_torchaudio_is_named_without_a_label():
    assert "torchvision==0.8.2+cu110 torchaudio==0.7.2 " in answer(NO_CODE + "A100, torch 1.7.1+cu101")
