"""A fix gives pip only names that are known to be the project's, and leads with no guessed upgrade."""

import pytest
from support.logs import SITE, first

from gpumatrix.model.verdict import Cause


def raised_in(path: str, error: str) -> str:
    return f'File "{SITE}/{path}", line 3, in run\n    step()\n{error}'


@pytest.mark.parametrize(
    ("log", "said"),
    [
        ("ModuleNotFoundError: No module named 'detectron2'", "facebookresearch/detectron2"),
        ("ModuleNotFoundError: No module named 'gizmo_kit'", "another name on the index"),
        (f"ImportError: cannot import name 'A' from 'Gizmo.b' ({SITE}/Gizmo/b.py)", "a later release"),
        (raised_in("apex/a.py", "TypeError: f() got an unexpected keyword argument 'b'"), "NVIDIA/apex"),
        (raised_in("mmcv/a.py", "TypeError: f() got an unexpected keyword argument 'b'"), "same major"),
    ],
)
def test_an_import_name_is_not_given_to_pip_on_trust(log: str, said: str) -> None:
    assert said in first(log).fix
    assert "pip install" not in first(log).fix
    assert "pip show" not in first(log).fix


@pytest.mark.parametrize(("module", "project"), [("Bio", "biopython"), ("tqdm", "tqdm"), ("yaml", "pyyaml")])
def test_a_known_project_gets_its_command(module: str, project: str) -> None:
    assert f"`pip install {project}`" in first(f"ModuleNotFoundError: No module named '{module}'").fix


@pytest.mark.parametrize(
    "log",
    [
        raised_in("gradio/a.py", "TypeError: f() got an unexpected keyword argument 'b'"),
        raised_in("gradio/a.py", f"ImportError: cannot import name 'b' from 'httpx' ({SITE}/httpx/a.py)"),
        "ImportError: cannot import name 'AdamW' from 'transformers'",
        "AttributeError: 'DynamicCache' object has no attribute 'get_usable_length'",
    ],
)
def test_the_pin_of_the_application_comes_before_a_guess_or_a_range(log: str) -> None:
    fix = first(log).fix
    assert fix.index("application pins") < fix.index("pip install")


def test_a_pin_that_is_too_old_does_not_come_first() -> None:
    log = "ImportError: cannot import name 'clear_device_cache' from 'accelerate.utils.memory'"
    assert first(log).fix.startswith('Run `pip install -U "accelerate>=0.32')


@pytest.mark.parametrize(
    ("log", "cause", "said"),
    [
        (
            "ImportError: cannot import name 'a' from partially initialized module 'gradio' "
            "(most likely due to a circular import) (/work/gradio.py)",
            Cause.NOT_COMPATIBILITY,
            "Rename",
        ),
        (
            f"torch 2.4.1+cu124\nOSError: {SITE}/torch_cluster/_a.so: undefined symbol: _ZN3c101aEv",
            Cause.ABI_MISMATCH,
            "torch-2.4.0+cu124.html",
        ),
        (
            f"NotFoundError: {SITE}/tensorflow_io/a.so: undefined symbol: _Z1av",
            Cause.ABI_MISMATCH,
            "TensorFlow",
        ),
        (
            "FloatingPointError: Loss became infinite or NaN at iteration=7!",
            Cause.NOT_COMPATIBILITY,
            "learning",
        ),
        (
            "import tensorflow.contrib  # needs tensorflow 1.15\nKeyError: 'a'",
            Cause.NOT_COMPATIBILITY,
            "last",
        ),
    ],
)
def test_a_failure_is_put_down_to_its_owner(log: str, cause: Cause, said: str) -> None:
    assert first(log).cause is cause
    assert said in first(log).fix
