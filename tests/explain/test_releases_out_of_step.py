"""Answers about binaries and packages from different releases hold for old and other stacks too."""

import pytest
from support.logs import SITE, answer, first

from gpumatrix.model.verdict import Cause

SYMBOL = "undefined symbol: _ZN3c104cuda9SetDeviceEi"
NO_NMS = "RuntimeError: operator torchvision::nms does not exist"
NO_PROCEDURE = "ImportError: DLL load failed: The specified procedure could not be found."


@pytest.mark.parametrize(
    ("log", "said", "not_said"),
    [
        (f"ImportError: {SITE}/detectron2/_C.so: {SYMBOL}", "clone of detectron2", "isolation detectron2"),
        (f"ImportError: {SITE}/amp_C.abi3.so: {SYMBOL}", "APEX_CUDA_EXT=1", "isolation apex"),
        (f"ImportError: {SITE}/vllm/_C.abi3.so: {SYMBOL}", "`pip check`", "vllm=="),
        (f"ImportError: adet/_C.abi3.so: {SYMBOL}", "adet._C was built", "that _C"),
        (f"ImportError: /u/.cache/torch_extensions/a/a.so: {SYMBOL}", "Delete the torch_extensions", "pip"),
        (f"ImportError: {SITE}/torch/lib/libtorch_python.so: {SYMBOL}", "torch==VERSION", "torch==2"),
        (f"torch 2.2.0\nImportError: {SITE}/flash_attn_2_cuda.abi3.so: {SYMBOL}", "FORCE_BUILD", "attn==2"),
        ("NotFoundError: ./op.so: undefined symbol: _ZN10tensorflow8OpKernelD2Ev", "get_link_flags", "torch"),
        (
            f'File "C:\\py\\lib\\site-packages\\h5py\\a.py", line 1, in <module>\n{NO_PROCEDURE}',
            "Visual C++",
            "torch",
        ),
        ("ImportError: libtorch_cpu.so: cannot open shared object file", "`import torch`", "other names"),
    ],
)
def test_an_extension_gets_a_step_that_can_work_for_it(log: str, said: str, not_said: str) -> None:
    assert said in answer(log)
    assert not_said not in answer(log)


@pytest.mark.parametrize(
    ("setup", "said", "not_said"),
    [
        ("torch 1.2.0", "torchvision==0.4.0", "torch==2"),
        ("torch 2.5.1, torchvision 0.20.1", "Uninstall both", "belongs to your torch"),
        ("torch 2.5.1+cpu, torchvision 0.20.1+cu121", "torchvision==0.20.1+cpu", "torch==2.5.1+cu"),
        ("Jetson Orin, torch 2.3.0", "from source", "--torch-backend"),
        ("Python 3.6.9", "1.N with 0.(N+1)", "replace all three"),
    ],
)
def test_torchvision_is_fitted_to_the_torch_that_is_there(setup: str, said: str, not_said: str) -> None:
    assert said in answer(f"{setup}\n{NO_NMS}")
    assert not_said not in answer(f"{setup}\n{NO_NMS}")


@pytest.mark.parametrize(
    ("log", "said"),
    [
        ("ValueError: numpy.ufunc size changed, may indicate binary incompatibility.", "a newer NumPy"),
        ("RuntimeWarning: numpy.dtype size changed, may indicate binary incompatibility.", "harmless"),
        ("Python 3.7.4\nImportError: numpy.core.multiarray failed to import", "pip install -U numpy"),
        ("AttributeError: module 'torch' has no attribute 'no_grad'", "a release before 1.4"),
        ("AttributeError: module 'torch.cuda' has no attribute 'amp'", "a release before 1.5"),
        ("AttributeError: module 'tensorflow._api.v1.config' has no attribute 'a'", "TensorFlow 1 is inst"),
        ("ModuleNotFoundError: No module named 'transformers.modeling_bert'", "upgrading it may not help"),
        ("Python 3.8.10\nModuleNotFoundError: No module named 'distutils.util'", "apt install"),
        ("RuntimeError: Exporting the operator a to ONNX opset version 9 is not supported.", "higher opset"),
        ("AttributeError: partially initialized module 'torchvision' has no attribute 'extension'", "0.20.1"),
        ("AttributeError: module 'torch.distributed' has no attribute 'ReduceOp'", "built without"),
        ("Python 3.13.1\nAttributeError: _ARRAY_API not found", "Upgrade the package"),
        ("KeyError: 'mistral'", "pip install -U transformers"),
        ("Python 2.7.18\nRuntimeError: module compiled against API version 0xb", "`pip install -U numpy`,"),
        ("terminate called after throwing\nwhat(): No such operator torchvision::nms", "C++ library"),
        ("a 1.0 requires six==1.15.0, but you have six 1.16.0 which is incompatible.", '"six==1.15.0"'),
        ("xformers 0.0.22 requires torch==2.0.1, but you have torch 2.1.0", "xformers==0.0.22.post7"),
    ],
)
def test_the_direction_is_the_one_that_the_log_allows(log: str, said: str) -> None:
    assert said in answer(log)


@pytest.mark.parametrize(
    "log",
    [
        f"ImportError: cannot import name 'load' from 'utils' ({SITE}/utils/__init__.py)",
        "AttributeError: 'DistributedDataParallel' object has no attribute 'encode'",
        "ValueError: Unknown layer: MyAttention",
    ],
)
def test_a_bug_in_the_application_is_not_put_down_to_a_release(log: str) -> None:
    assert first(log).cause is Cause.NOT_COMPATIBILITY
