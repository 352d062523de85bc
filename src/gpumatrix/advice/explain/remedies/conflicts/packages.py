"""Failures that no table settles, where the traceback still shows which packages to move."""

import re
import sys

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.python_names import load_table, table_for_module
from gpumatrix.advice.explain.remedies.conflicts.names import DISTINCTIVE_NAME
from gpumatrix.advice.explain.remedies.projects import (
    FRAMEWORKS,
    upgrade,
)
from gpumatrix.advice.explain.remedies.stacks import COMPANIONS
from gpumatrix.advice.explain.signatures import load_lists
from gpumatrix.advice.explain.text import as_clause
from gpumatrix.advice.explain.tracebacks import is_importing
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.versions import within

_PROVIDER = re.compile(r"(?:' from '|\bmodule '|No module named '(?=\w+\.)|Error: '(?=\w+\.))(\w+)")
_ORDINARY = re.compile(r"(?:Attribute|Type|Value|Key|Index)Error: ")
_ABOUT_AN_INTERFACE = re.compile(
    r"has no attribute|values to unpack|not subscriptable|KeyError|keyword argument"
)
_PICKLED = re.compile(r"Can't get attribute '\w+' on <module '(?!__main__)(\w+)")
_OF_A_MODEL = re.compile(
    r"(?:Model|ForCausalLM|Generation|Tokenizer|TokenizerFast|Config|Cache)'? (?:object )?has no"
)
_MODEL_LOADERS = ("transformers", "diffusers", "peft", "sentence_transformers")
_LOADING = ("from_pretrained", "_from_pretrained", "post_init", "from_config")
# None is left out, because that mostly stands for a file that is missing.
_OTHER_LAYOUT = re.compile(r"'(?:list|dict|tuple)' object (?:has no|is not)|conflicts with the method")
_CLASS = re.compile(r"'([A-Z]\w+)' object has no attribute|TypeError: ([A-Z]\w+)\.\w+\(\) (?:takes|missing)")
_IN_TOP_MODULE = re.compile(r"module '\w+' has no attribute")
_NO_SUBMODULE = re.compile(r"No module named '((\w+)\.[\w.]+)'")
_IMPORTED = re.compile(r"cannot import name '(\w+)' from '([\w.]+)'")
_NAME_OR_CALL_FAILED = re.compile(
    r"\(\) (?:got|takes|missing)|has no attribute|cannot import|No module named"
)


def packages_out_of_step(failure: Failure) -> Advice | None:
    """Names the two sides of a conflict that no table settles."""
    if pickled := _PICKLED.search(failure.line):
        package = distribution_of(pickled[1])
        return Advice(
            f"Install the {package} that saved the checkpoint, which may be a fork. If the checkpoint is the "
            f"newer of the two, {upgrade(package)}.",
            f"The checkpoint names a class that the installed {package} does not have.",
        )
    if "partially initialized" in failure.line or not _NAME_OR_CALL_FAILED.search(failure.line):
        return None
    named = _PROVIDER.search(failure.line)
    if named and named[1] in sys.stdlib_module_names:
        return Advice(
            "Use the Python that the application names, or take a release of {package} that supports yours.",
            f"{named[1]} is part of Python itself, so the code was written for another Python.",
        )
    asker, provider = _two_sides(failure)
    if provider == "triton":
        return None  # Its release follows from torch's, as the signature says.
    fix = _bring_into_step(asker, provider, failure)
    if fix is None:
        return None
    if _IN_TOP_MODULE.search(failure.line):
        fix += " A file of yours with the package's name does the same."
    if "transformers" in (asker, provider):
        fix += _before_transformers_5(failure)
    if class_ := _unfamiliar_class(failure):
        fix = (
            f"If {class_} is the application's class, give it the member "
            f"or the parameters that the caller expects, or pass another object. If it is a library's, "
            f"{as_clause(fix)}"
        )
    return Advice(fix)


def _two_sides(failure: Failure) -> tuple[str | None, str | None]:
    """The package whose code asked for something, and the one that should have provided it."""
    asker = failure.package if failure.package != TORCH else None
    if named := _PROVIDER.search(failure.line):
        return asker, distribution_of(named[1])
    for name in failure.packages:
        if name != TORCH and distribution_of(name) != asker:
            return asker, distribution_of(name)
    if owner := _owner_of_class(failure):
        return asker, owner
    if asker in (*_MODEL_LOADERS, *COMPANIONS) and not is_importing(failure.frames):
        # Nothing lies below it, so what does not fit is the code or the model above.
        return None, asker
    if not asker and _OF_A_MODEL.search(failure.line):
        return None, "transformers"
    return asker, None


def _bring_into_step(asker: str | None, provider: str | None, failure: Failure) -> str | None:
    if provider in (TORCH, *COMPANIONS):
        # `pip install -U torch` would leave its companions behind, and on Windows bring a CPU build.
        return (
            f"The log does not say whether {provider} is too old or too new: compare `pip show {provider}` "
            f"with the date of {asker or 'the code'}. Keep torch and install a release of "
            f"{asker or 'the code'} from its time, or install the torch of that date together with its "
            "companions."
        )
    if provider == "jax":
        return (
            "Code mostly fails this way beside a jax that is newer than itself. Install jax and jaxlib as "
            f"they were when {asker or 'the code'} came out, or upgrade that and keep jax."
        )
    if _is_in_no_release(failure):
        return (
            f"No recent release of {provider} is known to have that name, so upgrading it may not help. "
            f"Update {asker or 'the code'}, or install the {provider} that it pins, which may be an old one "
            "or a fork."
        )
    if asker and provider and asker != provider:
        both = "" if provider in FRAMEWORKS else f", and {provider} with it"
        return (
            "The log does not say which of the two is behind; `pip list` gives their releases. Install those "
            f"that the application pins, or else the {provider} that was current when your {asker} came out. "
            f"If the application allows, you can instead {upgrade(asker)}{both}."
        )
    if asker:
        return (
            "The log does not say which release is out of step. Install those that the application pins, or "
            f"else the libraries under {asker} as they were when your {asker} came out. If the application "
            f"allows, you can instead {upgrade(asker)}."
        )
    if provider:
        return (
            f"The log does not say whether {provider} is too old or too new; `pip list` gives yours. Install "
            "the one that the application pins, or that of the code's date. If the code is the newer of the "
            f"two, {upgrade(provider)}."
        )
    return None


def _is_in_no_release(failure: Failure) -> bool:
    """Whether the table of a package lacks the missing module, or the name that was imported from it."""
    if imported := _IMPORTED.search(failure.line):
        name, module = imported.groups()
        table = table_for_module(module)
        return bool(table and not table.name(module, name))
    submodule = _NO_SUBMODULE.search(failure.line)
    table = load_table(submodule[2]) if submodule else None
    return bool(submodule and table and not table.module(submodule[1]))


def _before_transformers_5(failure: Failure) -> str:
    if within(failure.installed("transformers"), "<5") or within(failure.setup.python or "", "<3.10"):
        return ""
    return ' With transformers 5, code from before 2026 mostly needs `pip install "transformers<5"`.'


def _owner_of_class(failure: Failure) -> str | None:
    """The library that has the class which the message names, if that name is a telling one."""
    named = _CLASS.search(failure.line)
    class_ = (named[1] or named[2]) if named else ""
    if not DISTINCTIVE_NAME.match(class_):
        return None
    if "ModelOutput" in class_:  # The tables leave these out.
        return "transformers"
    tables = filter(None, map(load_table, _MODEL_LOADERS))
    return next((table.distribution for table in tables if table.class_(class_)), None)


def _unfamiliar_class(failure: Failure) -> str | None:
    """The class that the message names, unless a package in the traceback is known to have it."""
    named = _CLASS.search(failure.line)
    if named is None or not failure.frames or _OF_A_MODEL.search(failure.line) or _owner_of_class(failure):
        return None
    class_ = named[1] or named[2]
    tables = filter(None, map(load_table, failure.packages))
    is_known = class_ in load_lists()["library_classes"] or any(table.class_(class_) for table in tables)
    return None if is_known else class_


def failed_between_packages(failure: Failure) -> Advice | None:
    """An ordinary exception in which the application has no part, so that it is not its bug."""
    if not (failure.frames and _ORDINARY.match(failure.line)):
        return None
    if "transformers_modules" in failure.frames[-1].path and _ABOUT_AN_INTERFACE.search(failure.line):
        return Advice(
            "Install the transformers that the model names, as `transformers_version` in its config.json, "
            "or download the model's newest code.",
            "The model's own code failed, as it does beside a transformers that it was not written for.",
            Cause.VERSION_CONFLICT,
        )
    loader = failure.frames[-1].package
    is_loading = any(frame.function in _LOADING for frame in failure.frames)
    if loader in _MODEL_LOADERS and is_loading and _OTHER_LAYOUT.search(failure.line):
        package = distribution_of(loader)
        return Advice(
            f"Install the {package} that the model's config.json names. For a model that is newer than "
            f"yours, {upgrade(package)}."
            + (_before_transformers_5(failure) if loader == "transformers" else ""),
            f"{loader} finds the model's files or code laid out as for another of its releases.",
            Cause.VERSION_CONFLICT,
        )
    return _failed_while_imported(failure)


def _failed_while_imported(failure: Failure) -> Advice | None:
    """The top-level code of one package fails in another, with none of the application's in between."""
    starts = [index for index, frame in enumerate(failure.frames) if frame.function == "<module>"]
    if not starts:
        return None
    frames = failure.frames[starts[-1] :]
    importer, raiser = frames[0].package, frames[-1].package
    if not (importer and raiser) or importer == raiser or not all(frame.package for frame in frames):
        return None
    # A package that is run as a program has top-level code too, and that acts on the user's input.
    if frames[0].path.endswith("__main__.py") or "main()" in failure.surroundings:
        return None
    importer, raiser = distribution_of(importer), distribution_of(raiser)
    return Advice(
        f"Install the {raiser} that the application pins, or that was current when your {importer} came out. "
        f"Or {upgrade(importer)}.",
        f"{importer} fails in {raiser} while it is imported, most often because their releases do not fit.",
        Cause.VERSION_CONFLICT,
    )
