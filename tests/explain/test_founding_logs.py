"""The reports that the project began with: each log gets the answer that its author needed."""

import pytest
from support.logs import SITE, explained, first, traceback

FP16_GEMM = traceback(
    "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa, opb, "
    "m, n, k, &falpha, a, CUDA_R_16F, lda, b, CUDA_R_16F, ldb, CUDA_R_32F, CUBLAS_GEMM_DFALT_TENSOR_OP)`",
    r"D:\trainer\train.py",
    r"D:\trainer\venv\lib\site-packages\torch\autograd\__init__.py backward",
)
MAXWELL = """\
| NVIDIA-SMI 528.49       Driver Version: 528.49       CUDA Version: 12.0     |
|   0  Quadro M4000       WDDM  | 00000000:03:00.0  On |                  N/A |
"""


def test_fp16_on_maxwell_names_the_missing_feature_and_the_test_that_decides():
    explanation = explained(MAXWELL + FP16_GEMM)
    (finding,) = explanation.findings
    assert finding.cause == "arch-too-old"
    assert "this GPU has no native fp16 and no tensor cores" in finding.message
    assert "out-of-memory" in finding.message
    assert all(words in finding.fix for words in ("gpumatrix doctor", "versions", "forward and backward"))
    assert (explanation.setup.gpu, explanation.setup.driver) == ("sm_52", "528.49")


def test_the_same_error_claims_nothing_of_a_gpu_that_is_unknown_or_has_fp16():
    assert "Give --gpu" in first(FP16_GEMM).fix
    assert "native fp16" not in first(FP16_GEMM, gpu="sm_86").message


def test_the_version_mismatches_beside_it_are_named():
    log = (
        "WARNING  Package wrong version: torchvision 0.15.2+cu118 required 0.16.2+cu118\n"
        + MAXWELL
        + FP16_GEMM
        + "RuntimeError: Error(s) in loading state_dict for CLIPTextModel:\n"
        + '\tMissing key(s) in state_dict: "text_model.embeddings.position_ids".\n'
    )
    explanation = explained(log)
    assert explanation.findings[0].cause == "arch-too-old"
    conflicts = [f.message + f.evidence for f in explanation.findings if f.cause == "version-conflict"]
    assert any("transformers" in text and "position_ids" in text for text in conflicts)
    assert any("0.16.2+cu118" in text for text in conflicts)
    assert explanation.setup.packages == {"torchvision": "0.15.2+cu118"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251", "utf-16"])
def test_a_small_laptop_gpu_is_out_of_memory_whatever_the_folder_is_called(encoding):
    log = "[0] : NVIDIA GeForce RTX 3050 Ti Laptop GPU\n" + traceback(
        "tensorflow.python.framework.errors_impl.ResourceExhaustedError: OOM when allocating tensor with "
        "shape[4,256,130,130] and type float on /device:GPU:0 by allocator GPU_0_bfc",
        r"C:\Users\Юля\faces\python-3.6.8\lib\site-packages\tensorflow\python\client\session.py",
    )
    explanation = explained(log.encode(encoding))
    (finding,) = explanation.findings
    assert finding.cause == "out-of-memory"
    assert "too little free memory for this model" in finding.message
    assert "The versions are seldom at fault. Nor are the folder names." in finding.message
    assert (explanation.setup.gpu, explanation.suggestion) == ("sm_86", None)


DS_REPORT = """\
ninja .................. [OKAY]
sparse_attn ............ [YES] ...... [OKAY]
"""


@pytest.mark.parametrize(
    ("error", "cause", "words"),
    [
        ("RuntimeError: CUDA: Error- invalid ptx", "arch-too-old", "sm_70"),
        ("CUDA error: no kernel image is available for execution on the device", "arch-not-built", "code"),
        ("cannot import name 'SAVE_STATE_WARNING'", "version-conflict", "another release"),
        (
            "ImportError: cannot import name 'SAVE_STATE_WARNING' from 'torch.optim.lr_scheduler'",
            "version-conflict",
            "gone from torch 1.8 on",
        ),
        (
            f"ImportError: {SITE}/ops/sparse_attn_op.so: undefined symbol: _ZN6caffe28TypeMeta4MakeEv",
            "abi-mismatch",
            "another torch",
        ),
        ("RuntimeError: dlsym unable to load function", "library-missing", "libcuda.so"),
        ("IndexError: map::at", "driver-too-new", "R470"),
        ("AttributeError: module 'triton' has no attribute 'kernel'", "version-conflict", "triton.kernel"),
        (
            "Exception: Installed CUDA version 11.0 does not match the version torch was compiled with 10.1",
            "toolchain",
            "nvcc",
        ),
        (
            "config.h:129:2: error: #error -- unsupported GNU version! gcc versions later than 8 are not "
            "supported!\nninja: build stopped: subcommand failed.",
            "toolchain",
            "gcc up to 8",
        ),
    ],
)
def test_each_way_in_which_sparse_attention_failed_after_an_okay(error, cause, words):
    finding = first(DS_REPORT + traceback(error, f"{SITE}/deepspeed/ops/sparse_attention/matmul.py"))
    assert (finding.cause, finding.severity) == (cause, "error")
    assert words in finding.message


def test_a_crash_in_an_onnx_runtime_provider_points_at_mixed_releases():
    finding = first(
        'Thread 1 "speak" received signal SIGSEGV, Segmentation fault.\n'
        "#0  0x00007f21 in ?? () from /usr/lib/libonnxruntime_providers_cuda.so\n"
        "#1  0x00007f22 in ?? () from /opt/speak/libonnxruntime.so.1.11.1\n"
    )
    assert finding.cause == "library-mismatch"
    assert "another release" in finding.message
    assert "gpumatrix doctor" in finding.fix


def test_a_resume_that_skips_too_far_and_exits_cleanly_is_not_put_down_to_the_stack():
    explanation = explained(
        "A matching Triton is not available, some optimizations will not be enabled.\n"
        "Error caught was: No module named 'triton'\n"
        "gradient accumulation steps = 4\n"
        "skipping 80 epochs\n"
        "steps:   0%|          | 0/500 [00:00<?, ?it/s]\n"
        "model saved.\n"
    )
    assert explanation.findings[0].cause == "unknown"
    assert "holds no error that gpumatrix knows" in explanation.findings[0].message
    assert {finding.severity for finding in explanation.findings} == {"note"}
    assert explanation.suggestion is None
