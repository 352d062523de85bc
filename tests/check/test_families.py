"""The shipped families on the shipped catalog. Each fault stands beside the nearest stack without it."""

import pytest

FLASH = "flash-attn==2.8.3+cu12torch2.8cxx11abiTRUE"
WINDOWS = "--platform windows"
ARM = "--platform arm64"


@pytest.mark.parametrize(
    ("gpu", "broken", "cause", "sound"),
    [
        ("RTX 5090", "torch==2.8.0 vllm==0.6.3", "version-conflict", "torch==2.8.0 vllm==0.10.2"),
        ("RTX 5090", "vllm==0.6.2", "arch-not-built", "vllm==0.11.0"),
        ("RTX 5090", "torch==2.7.0+cu128 vllm==0.9.1", "arch-not-built", "torch==2.7.0+cu128 vllm==0.9.2"),
        ("A100", "torch==2.11.0+cu128 vllm==0.21.0", "library-mismatch", "torch==2.11.0 vllm==0.21.0"),
        ("RTX 5090", "--driver 580.95.05 vllm==0.35.0", "driver-too-old", "--driver 595.58 vllm==0.35.0"),
        ("A100", "vllm==0.8.5 transformers==5.0.0", "version-conflict", "vllm==0.8.5 transformers==4.51.3"),
        ("T4", "sglang==0.5.8", "arch-not-built", "sglang[srt]==0.4.6.post5"),
        ("H100", "torch==2.12.1 sglang-kernel==0.4.4", "abi-mismatch", "torch==2.11.0 sglang-kernel==0.4.4"),
        ("A100", "torch==2.8.0 flashinfer-python==0.5.3 flashinfer-cubin==0.5.2", "version-conflict",
         "torch==2.8.0 flashinfer-python==0.5.3 flashinfer-cubin==0.5.3"),
        ("H100", "torch==2.11.0 flashinfer-python==0.6.12 flashinfer-jit-cache==0.6.9+cu130",
         "version-conflict",
         "torch==2.11.0 flashinfer-python==0.6.12 flashinfer-jit-cache==0.6.12+cu130"),
        ("A100", f"torch==2.7.1 {FLASH}", "abi-mismatch", f"torch==2.8.0 {FLASH}"),
        ("A100", f"torch==2.8.0 {FLASH.replace('TRUE', 'FALSE')}", "abi-mismatch", f"torch==2.8.0 {FLASH}"),
        ("RTX 5090", "xformers==0.0.32.post2", "arch-not-built", "xformers==0.0.33.post2"),
        ("A100", "torch==2.11.0 bitsandbytes==0.47.0", "library-missing",
         "torch==2.11.0 bitsandbytes==0.48.2"),
        ("A100", "torch==2.15.0 bitsandbytes==0.49.2", "library-missing",
         "torch==2.15.0 bitsandbytes==0.50.0"),
        ("V100", "torch==2.8.0 bitsandbytes==0.46.0", "arch-not-built", "torch==2.8.0 bitsandbytes==0.47.0"),
        ("A100", "torch==2.9.1 torchao==0.18.0", "version-conflict", "torch==2.9.1 torchao==0.17.0"),
        ("A100", "torch==2.9.1 torchcodec==0.10.0", "abi-mismatch", "torch==2.9.1 torchcodec==0.9.1"),
        ("A100", "torch==2.4.1 ctranslate2==4.4.0", "library-mismatch", "torch==2.4.1 ctranslate2==4.5.0"),
        ("A100", "torch==2.11.0 faster-whisper==1.2.1", "library-mismatch",
         "torch==2.10.0 faster-whisper==1.2.1"),
        ("RTX 5090", "cupy-cuda11x==13.6.0", "arch-not-built", "cupy-cuda12x==13.6.0"),
        ("V100", "jax[cuda13]==0.8.0", "arch-not-built", "jax[cuda12]==0.8.0"),
        ("A100", "torch==2.6.0 jax==0.6.2 jax-cuda12-plugin==0.6.2", "library-mismatch",
         "torch==2.8.0 jax==0.6.2 jax-cuda12-plugin==0.6.2"),
        ("A100", "torch==2.5.1 tensorflow==2.17.1", "library-mismatch", "torch==2.3.1 tensorflow==2.17.1"),
        ("A100", "--platform windows tensorflow==2.19.0", "cpu-build", "tensorflow==2.19.0"),
        ("P40", "torch==2.3.0 triton==2.3.0", "arch-too-old", "torch==2.3.0"),
        ("DGX Spark", "torch==2.9.0+cu130 triton==3.5.0", "arch-not-built", "torch==2.11.0 triton==3.6.0"),
        ("A100", "torch==2.4.0 torchvision==0.19.0+cpu", "cpu-build", "torch==2.4.0 torchvision==0.19.0"),
        ("B200", "--platform arm64 torch==2.6.0+cu126", "arch-not-built",
         "--platform arm64 torch==2.7.0+cu128"),
        ("A100", "jax[cuda12]==0.4.35 nvidia-cuda-nvcc-cu12==12.9.86", "version-conflict",
         "jax[cuda12]==0.4.35 nvidia-cuda-nvcc-cu12==12.8.93"),
        ("RTX 5090", f"{WINDOWS} torch==2.9.1+cu128 xformers==0.0.33.post2", "arch-not-built",
         "torch==2.9.1+cu128 xformers==0.0.33.post2"),
        ("A100", "torch==2.10.0 torchaudio==2.11.0+cu128", "abi-mismatch",
         "torch==2.11.0+cu128 torchaudio==2.11.0+cu128"),
        ("A100", "torch==2.2.0+cu121 torchaudio==2.11.0+cu121", "no-such-build",
         "torch==2.2.0+cu121 torchaudio"),
        ("A100", "torch==2.12.0+cu132 torchaudio==2.11.0", "no-such-build",
         "torch==2.12.0+cu130 torchaudio==2.11.0"),
        ("A100", "torch==2.6.0+cu124 torchvision==0.21.0+cu121", "no-such-build",
         "torch==2.6.0+cu124 torchvision==0.21.0+cu124"),
        ("A100", "torch==2.6.0+cu126 vllm==0.8.5", "abi-mismatch", "torch==2.6.0+cu124 vllm==0.8.5"),
        ("A100", "torch==2.2.2 deepspeed==0.15.3", "version-conflict", "torch==2.3.0 deepspeed==0.15.3"),
        ("A100", "torch==2.3.1 deepspeed==0.19.7", "version-conflict", "torch==2.3.1 deepspeed==0.19.8"),
        ("A100", "torch==2.1.2 xformers==0.0.23.post1+cu118", "library-mismatch",
         "torch==2.1.2+cu118 xformers==0.0.23.post1+cu118"),
        ("A100", "--python 3.13 tensorrt==10.7.0", "no-such-build", "--python 3.13 tensorrt==10.9.0.34"),
        ("RTX 5090", f"{WINDOWS} torch==2.8.0+cu128 xformers==0.0.32.post2", "arch-not-built",
         f"{WINDOWS} torch==2.8.0+cu128"),
        ("RTX 4090", f"{WINDOWS} torch==2.7.1+cu128 xformers==0.0.31", "library-missing",
         f"{WINDOWS} torch==2.7.1+cu128 xformers==0.0.31.post1"),
        ("RTX 4090", f"{WINDOWS} torch==2.4.0+cu121 numpy==2.0.0", "abi-mismatch",
         f"{WINDOWS} torch==2.4.1+cu121 numpy==2.0.0"),
        ("RTX 4090", f"{WINDOWS} --python 3.13 torch==2.5.1+cu124", "no-such-build",
         f"{WINDOWS} --python 3.13 torch==2.6.0+cu124"),
        ("RTX 4090", f"{WINDOWS} torch==2.4.1+cu124 bitsandbytes==0.43.1", "library-missing",
         f"{WINDOWS} torch==2.4.1+cu124 bitsandbytes==0.43.2"),
        ("RTX 4090", f"{WINDOWS} torch==2.7.1+cu128 torchcodec==0.5", "no-such-build",
         f"{WINDOWS} torch==2.8.0+cu128 torchcodec==0.7.0"),
        ("RTX 4090", f"{WINDOWS} ctranslate2==4.6.1 setuptools==82.0.0", "version-conflict",
         f"{WINDOWS} ctranslate2==4.6.2 setuptools==82.0.0"),
        ("V100", "tensorrt==10.5.0", "arch-too-old", "tensorrt==10.4.0"),
        ("A100", "--driver 550.54.15 tensorrt==11.4.0.106", "driver-too-old",
         "--driver 550.54.15 tensorrt-cu12==11.4.0.106"),
    ],
)  # fmt: skip
def test_a_fault_and_its_cure(ask, gpu, broken, cause, sound):
    answer = ask(gpu, broken)
    errors = [finding["cause"] for finding in answer["findings"] if finding["severity"] == "error"]
    assert cause in errors, answer["findings"]
    assert ask(gpu, sound)["status"] == "expected"


@pytest.mark.parametrize(
    ("gpu", "unread", "read"),
    [
        ("RTX 3090", f"{WINDOWS} triton==3.2.0", "triton==3.2.0"),
        ("RTX 3090", f"{WINDOWS} torch==2.6.0+cu124 deepspeed==0.17.1",
         f"{WINDOWS} torch==2.6.0+cu124 deepspeed==0.16.5"),
        ("GH200", "--platform arm64 tensorrt==10.4.0", "--platform arm64 tensorrt==10.5.0"),
        ("RTX 5090", f"{WINDOWS} torch==2.7.1+cu118", f"{WINDOWS} torch==2.7.1+cu128"),
        ("RTX 5090", f"{WINDOWS} ctranslate2==4.4.0", f"{WINDOWS} ctranslate2==4.7.0"),
        ("RTX 5090", f"{WINDOWS} onnxruntime-gpu==1.17.0", f"{WINDOWS} onnxruntime-gpu==1.23.2"),
        ("RTX 3090", f"{WINDOWS} ctranslate2==4.4.0 torch==2.5.1+cu121",
         f"{WINDOWS} ctranslate2==4.5.0 torch==2.5.1+cu121"),
        ("RTX 3090", f"{WINDOWS} ctranslate2==4.7.0 torch==2.9.0+cu130",
         f"{WINDOWS} ctranslate2==4.7.0 torch==2.9.0+cu128"),
        ("RTX 3090", f"{WINDOWS} onnxruntime-gpu==1.22.0 torch==2.7.1+cu118",
         f"{WINDOWS} onnxruntime-gpu==1.22.0 torch==2.7.1+cu126"),
    ],
)  # fmt: skip
def test_a_build_for_another_platform_does_not_inherit_a_yes(ask, gpu, unread, read):
    assert ask(gpu, unread)["status"] == "unknown"
    assert ask(gpu, read)["status"] == "expected"


@pytest.mark.parametrize(
    ("gpu", "doubtful", "reason", "sound"),
    [
        ("GB10", f"{ARM} torch==2.9.0+cu128", "NVRTC", f"{ARM} torch==2.9.0+cu130"),
        ("RTX 5090", "tensorrt==10.1.0", "pins no tensorrt-cu12", "tensorrt==10.8.0.43"),
        ("B300", "torch==2.8.0", "NVRTC", "torch==2.8.0+cu129"),
        ("B300", "torch==2.9.0+cu129 vllm==0.12.0", "ptxas", "vllm==0.21.0"),
        ("T4", "vllm==0.9.2", "triton 3.3", "vllm==0.8.5.post1"),
        ("T4", "vllm==0.11.0", "V1 engine", "vllm==0.11.2"),
        ("A100", "torch==2.6.0+cu126 torchcodec==0.2.1", "C++ ABI", "torch==2.6.0+cu124 torchcodec==0.2.1"),
        ("A100", "torch==2.7.0 nvidia-nccl-cu12==2.21.5", "may not load",
         "torch==2.7.0 nvidia-nccl-cu12==2.27.3"),
        ("A100", "torch==2.12.0 nvidia-nccl-cu12==2.27.3", "may not load", "torch==2.12.0"),
        ("A100", "tensorflow==2.21.0 triton==3.7.1", "LLVM", "tensorflow==2.21.0 triton==3.6.0"),
        ("GH200", f"{ARM} triton==3.4.0", "x86-64 only", f"{ARM} triton==3.5.0"),
        ("GH200", f"{ARM} torch==2.8.0+cu129 xformers==0.0.32.post2", "no Arm wheel",
         f"{ARM} torch==2.8.0+cu129"),
        ("GH200", f"{ARM} torch==2.9.0+cu130 torchcodec==0.8.1", "no Arm wheel",
         f"{ARM} torch==2.11.0 torchcodec==0.11.1"),
        ("GH200", f"{ARM} tensorrt-cu12==10.16.1.11", "no Arm bindings", f"{ARM} tensorrt-cu13==10.16.1.11"),
        ("RTX 4090", f"{WINDOWS} torch==2.1.2+cu118 xformers==0.0.23.post1", "CUDA 12.1",
         f"{WINDOWS} torch==2.1.2+cu118 xformers==0.0.23.post1+cu118"),
        ("RTX 4090", f"{WINDOWS} torch==2.10.0+cu130 xformers==0.0.34", "CUDA 12.8",
         f"{WINDOWS} torch==2.10.0+cu128 xformers==0.0.34"),
        ("RTX 4090", f"{WINDOWS} torch==2.3.1+cu121 onnxruntime-gpu==1.19.2", "brings cuDNN 8",
         f"{WINDOWS} torch==2.4.1+cu121 onnxruntime-gpu==1.19.2"),
        ("RTX 4090", f"{WINDOWS} torch==2.4.1+cu118 onnxruntime-gpu==1.18.0", "brings cuDNN 9",
         f"{WINDOWS} torch==2.3.1+cu118 onnxruntime-gpu==1.18.0"),
        ("RTX 4090", f"{WINDOWS} torch==2.4.1+cu121 deepspeed==0.15.0", "compiled for torch 2.3",
         f"{WINDOWS} torch==2.3.1+cu121 deepspeed==0.15.0"),
        ("RTX 4090", f"{WINDOWS} --python 3.13 torch==2.6.0+cu124 deepspeed==0.16.5", "3.10 to 3.12",
         f"{WINDOWS} --python 3.12 torch==2.6.0+cu124 deepspeed==0.16.5"),
    ],
)  # fmt: skip
def test_a_likely_fault_leaves_the_answer_open(ask, gpu, doubtful, reason, sound):
    answer = ask(gpu, doubtful)
    assert answer["status"] == "unknown"
    assert any(reason in finding["message"] for finding in answer["findings"]), answer["findings"]
    assert ask(gpu, sound)["status"] == "expected"


@pytest.mark.parametrize(
    ("needy", "condition", "sound"),
    [
        ("torch==2.4.0+cu121", "libomp140.x86_64.dll is installed", "torch==2.4.1+cu121"),
        ("ctranslate2==4.6.1", "setuptools is older than 82", "ctranslate2==4.6.1 setuptools==80.9.0"),
        ("ctranslate2==3.24.0", "CUDA 11 and cuDNN 8 are installed and on PATH", "ctranslate2==4.4.0"),
    ],
)
def test_what_a_windows_build_takes_for_granted_is_in_the_headline(ask, needy, condition, sound):
    assert condition in ask("RTX 4090", f"{WINDOWS} {needy}")["assumes"]
    assert condition not in ask("RTX 4090", f"{WINDOWS} {sound}")["assumes"]


def test_an_early_sglang_is_not_sent_to_an_extra_that_brings_no_kernels(ask):
    answer = ask("RTX 4090", "sglang[srt]==0.2.7")
    assert answer["status"] == "unknown"
    assert not any("[srt]" in finding.get("fix", "") for finding in answer["findings"])


def test_a_tensorrt_that_is_too_old_for_the_gpu_is_not_cured_with_an_older_one(ask):
    assert ask("RTX 5090", "tensorrt==10.3.0")["suggestion"]["pins"] == ["tensorrt==10.8.0.43"]


def test_tensorrt_on_a_jetson_is_not_the_build_on_the_index(ask):
    assert ask("Jetson AGX Orin", "--platform arm64 tensorrt==10.7.0")["status"] == "unknown"


def test_a_companion_without_a_label_is_assumed_to_come_from_the_index_of_torch(ask):
    answer = ask("RTX 3090", f"{WINDOWS} torch==2.5.1+cu124 torchvision==0.20.1")
    assert (answer["status"], answer["assumes"]) == (
        "expected",
        ["torchvision is from the same index as torch"],
    )


def test_a_pin_brings_what_it_computes_with(ask):
    assert ask("A100", "vllm==0.6.2")["judged"] == {"vllm": "0.6.2", "torch": "2.4.0"}
    assert ask("A100", "torch vllm<0.7")["judged"] == {"vllm": "0.6.6.post1", "torch": "2.5.1"}
    judged = ask("A100", "sglang==0.5.7")["judged"]
    assert (judged["sgl-kernel"], judged["flashinfer-python"]) == ("0.3.20", "0.5.3")


def test_the_cpu_onnxruntime_of_faster_whisper_is_not_its_engine(ask):
    assert ask("T4", "faster-whisper==1.1.1 onnxruntime==1.20.1")["status"] == "expected"


def test_the_ptx_floor_holds_for_each_library_that_decides(ask):
    assert ask("RTX 5090", "vllm==0.35.0")["drivers"] == {"floor": "595.45.04"}
    assert ask("A100", "vllm==0.35.0")["drivers"] == {"floor": "580"}


def test_sparse_attention_with_triton_1_needs_volta(ask):
    stack = "torch==1.13.1 triton==1.0.0 deepspeed==0.9.5"
    assert [ask(gpu, stack)["status"] for gpu in ("P100", "V100")] == ["incompatible", "expected"]


def test_in_a_freeze_what_vllm_installed_for_optional_features_does_not_decide(ask):
    pins = "torch==2.8.0 vllm==0.10.2 xformers==0.0.32.post1 xgrammar==0.1.23"
    assert ask("RTX 5090", pins)["status"] == "incompatible"
    assert ask("RTX 5090", f"{pins} nvidia-cublas-cu12==12.8.4.1")["status"] == "expected"
