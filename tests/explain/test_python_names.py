"""A name that is not there leads to the releases that have it, in the right direction."""

import importlib
from pathlib import Path

import pytest
from support.logs import SITE, first, traceback

from gpumatrix.advice.explain.python_names import NameTable, format_table


def raised_in(package, error):
    return traceback(error, "/srv/app/main.py", f"{SITE}/{package}/core.py")


@pytest.mark.parametrize(
    ("error", "releases"),
    [
        ("AttributeError: module 'torchaudio' has no attribute 'AudioMetaData'", "torchaudio>=2.1,<2.9"),
        ("AttributeError: module 'torch' has no attribute 'float8_e8m0fnu'", "torch>=2.7"),  # compiled
        ("ModuleNotFoundError: No module named 'torch._six'", "torch<2.0"),
        ("No module named 'torchvision.transforms.functional_tensor'", "torchvision<0.17"),
        ("ModuleNotFoundError: No module named 'triton.ops'", "torch==2.5.1"),
        ("AttributeError: `np.Inf` was removed in the NumPy 2.0 release.", "numpy<2.0"),
        ("ImportError: cannot import name 'AdamW' from 'transformers'", "transformers<4.50"),  # lazy
        ("ImportError: cannot import name 'Gemma3ForCausalLM' from 'transformers'", "transformers>=4.50,<5"),
        ("ImportError: cannot import name 'FluxPipeline' from 'diffusers'", "diffusers>=0.30"),
        ("ImportError: cannot import name 'cached_download' from 'huggingface_hub'", "<0.26"),
        ("TrainingArguments.__init__() got an unexpected keyword argument 'eval_strategy'", ">=4.41"),
        # It is inherited, went in 4.49, and came back much later.
        ("AttributeError: 'DynamicCache' object has no attribute 'get_max_length'", ">=4.36,<4.49"),
        ("has model type `qwen3` but Transformers does not recognize this architecture", ">=4.51"),
    ],
)  # fmt: skip
def test_the_releases_that_have_the_name(error, releases):
    finding = first(raised_in("asker", error))
    assert finding.cause == "version-conflict"
    assert releases in finding.fix


def test_the_package_that_asked_is_moved_the_other_way():
    gone = "ImportError: cannot import name 'HfFolder' from 'huggingface_hub'"
    new = "ImportError: cannot import name 'DDUFEntry' from 'huggingface_hub'"
    assert "pip install -U gradio" in first(raised_in("gradio", gone)).fix
    assert "an older asker" in first(raised_in("asker", new)).fix


def test_a_name_that_moved_or_was_renamed_is_given():
    moved = "ImportError: cannot import name 'randn_tensor' from 'diffusers.utils'"
    renamed = "TypeError: SFTConfig.__init__() got an unexpected keyword argument 'max_seq_length'"
    assert "import it from diffusers.utils.torch_utils" in first(moved).fix
    assert "pass max_length" in first(renamed).fix


def test_an_argument_that_the_library_passes_to_an_override_means_an_older_library():
    error = "TypeError: Coach.compute_loss() got an unexpected keyword argument 'num_items_in_batch'"
    assert "transformers<4.46" in first(raised_in("transformers", error)).fix


def test_no_other_release_is_advised_where_the_installed_one_has_the_name():
    error = "ImportError: cannot import name 'AdamW' from 'transformers'"
    finding = first("transformers==4.40.2\n" + raised_in("asker", error))
    assert "transformers<" not in finding.fix
    assert "reinstall" in finding.fix


@pytest.mark.parametrize(
    "error",
    [
        "AttributeError: module 'torch' has no attribute 'zeroes'",
        "AttributeError: 'Attention' object has no attribute 'num_heads'",
        "AttributeError: 'SpeechTrainer' object has no attribute 'tokenizer'",
        "AttributeError: 'Trainer' object has no attribute 'tokenizer'",
        "TypeError: load() got an unexpected keyword argument 'map_locaton'",
        "TypeError: Encoder.forward() got an unexpected keyword argument 'mask'",
    ],
)
def test_the_applications_own_names_are_not_looked_up_in_a_library(error):
    assert first(traceback(error)).cause == "not-compatibility"


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("read_python_names")


LAZY_INIT = """
if TYPE_CHECKING:
    from .shapes import *
else:
    sys.modules[__name__] = _LazyModule(__name__)
"""
OLD_SHAPES = '''
if TYPE_CHECKING:
    from typing import Unreal

class Base:
    def __init__(self, size):
        """def not_a_function(): pass"""
        self.area = size

class Square(Base):
    pass

def _hidden(): ...
'''


def test_a_table_is_read_from_source_without_running_it(reader):
    masks = {}
    for index, shapes in enumerate(
        [OLD_SHAPES, OLD_SHAPES.replace("area", "extent").replace("size", "side")]
    ):
        modules = [
            ("demo", "demo", reader.outline_of(LAZY_INIT)),
            ("demo.shapes", "demo", reader.outline_of(shapes)),
        ]
        for key in reader.keys_of(modules, reader.Package("demo", "1")):
            masks[key] = masks.get(key, 0) | 1 << index
    table = NameTable(format_table("demo", ["1.0", "1.1"], masks))
    assert table.name("demo", "Square") == table.name("demo.shapes", "_hidden") == table.all
    assert [table.name("demo", name) for name in ("_hidden", "Unreal", "not_a_function")] == [0, 0, 0]
    assert table.runs(table.member("Square", "area")) == [(None, "1.1")]
    assert table.runs(table.parameter("Square.__init__", "side")) == [("1.1", None)]


def test_a_name_that_is_imported_from_the_wrong_module_is_the_applications_bug():
    finding = first("ImportError: cannot import name 'load_image' from 'diffusers'")
    assert finding.cause == "not-compatibility"
    assert "`from diffusers.utils import load_image`" in finding.fix


def test_a_name_that_is_gone_is_not_dated_from_when_the_table_first_saw_it():
    message = first("ImportError: cannot import name 'cached_download' from 'huggingface_hub'").message
    assert message == "huggingface_hub.cached_download is gone from huggingface-hub 0.26 on."


def test_a_keyword_without_its_quotes_is_looked_up_too():
    line = "TypeError: Accelerator.__init__() got an unexpected keyword argument {}"
    assert first(line.format("dispatch_batches")).fix == first(line.format("'dispatch_batches'")).fix
    assert "accelerate<1" in first(line.format("dispatch_batches")).fix
