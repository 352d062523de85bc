"""`explain` blames torch for a missing kernel only where the log shows torch."""

import pytest
from support.logs import answer

NO_CODE = "no kernel image is available for execution on the device"
OF_TORCH = f"RuntimeError: CUDA error: {NO_CODE}\n"
NVRTC = "nvrtc: error: invalid value for --gpu-architecture (-arch)"


def frame(path, source):
    return f'  File "{path}", line 3, in forward\n    {source}\n'


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (f"simtk.SimException: could not compile: {NVRTC}\nRTX 4070", "CUDA 11.8 or later"),
        (f"what():  sort failed: {NO_CODE}\nRTX 3070, CUDA 10.2", "CUDA 10.2 cannot compile for sm_86"),
        (f"RuntimeError: radix_sort: cudaErrorNoKernelImageForDevice: {NO_CODE}\nGTX 1070", "before 13"),
        (f"mxnet.base.MXNetError: ErrStr:{NO_CODE}\nRTX 3060", "mxnet-cu112"),
        (f"Faiss assertion 'err == cudaSuccess' failed: CUDA error 209 {NO_CODE}", "Faiss"),
        (f"onnxruntime: Relu node: CUDA error {NO_CODE}\nTesla V100", "<1.21"),
        ("miner: set_constants: invalid device symbol\nRTX 3080", "CUDA 11.1 or later"),
        ("XGBoostError: XGBoost version not compiled with GPU support.", "--no-deps xgboost"),
        ("Error: unsupported GPU sm_120", "If it uses torch"),
    ],
)
def test_another_program_gets_no_torch(log, said):
    text = answer(log)
    assert said in text
    assert "torch==" not in text


@pytest.mark.parametrize("message", [NO_CODE, NVRTC, f'I keep getting "{NO_CODE}"'])
def test_cudas_words_alone_leave_open_whether_it_is_torch(message):
    text = answer(f"{message}\nRTX 5070")
    assert "torch==2.7.1+cu128" in text
    assert "If the program does not use torch" in text


def test_a_folder_with_a_packages_name_is_not_that_package():
    assert "apex" not in answer(frame("/home/me/apex/train.py", "x.cuda()") + OF_TORCH)


def test_a_servers_exception_may_hold_torchs_message():
    assert "torch==2.7.1+cu128" in answer(f"gradio.exceptions.Error: CUDA error: {NO_CODE}\nRTX 5070")


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (frame("/src/detectron2/layers/nms.py", "run(x)") + OF_TORCH, "Rebuild detectron2"),
        (frame("/site-packages/deepspeed/ops/lamb.py", "run(x)") + OF_TORCH, "torch_extensions"),
        (frame("/site-packages/mamba_ssm/a.py", "causal_conv1d_cuda.fwd(x)") + OF_TORCH, "CONV1D_FORCE"),
        (frame("/site-packages/flash_attn/a.py", "run(x)") + OF_TORCH + "RTX 4090", "CUDA_ARCHS to 80,"),
        (f"error in roi_pool_cuda: {NO_CODE}", "an extension's: delete"),
        (f"Error {NO_CODE} at line 9 in file /src/csrc/ops.cu", "For bitsandbytes"),
        ("OSError: Could not find compatible tinycudann extension.\nRTX 2080", "ARCHITECTURES to 75"),
    ],
)  # fmt: skip
def test_an_extension_is_rebuilt_with_the_settings_that_it_reads(log, said):
    assert said in answer(log)
