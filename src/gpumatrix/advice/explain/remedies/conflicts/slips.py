"""Mistakes in the application that look like a conflict of versions."""

import re
from difflib import get_close_matches
from posixpath import dirname

from gpumatrix.advice.explain.distributions import distribution_of
from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.python_names import NameTable, load_table, table_for_module
from gpumatrix.advice.explain.remedies.conflicts.names import called_class, tables_for
from gpumatrix.advice.explain.remedies.projects import is_on_the_index
from gpumatrix.advice.explain.signatures import load_lists
from gpumatrix.advice.explain.tracebacks import is_importing
from gpumatrix.model.families import TORCH
from gpumatrix.model.verdict import Cause
from gpumatrix.verdicts.versions import within

# Private names, and those with digits such as uint16, are mostly real ones that the tables lack.
_NAME = r"([A-Za-z][A-Za-z_]*(?:[123][dD])?)(?:'|$)"
_IN_MODULE = re.compile(rf"(?<!initialized )module '?([\w.]+)'? has no attribute '?{_NAME}")
_IMPORTED = re.compile(rf"cannot import name '{_NAME} from '([\w.]+)'")
_SUBMODULE = re.compile(rf"No module named '([\w.]+)\.{_NAME}(?!; )")
_MEMBER = re.compile(rf"'([A-Z]\w+)' object has no attribute '{_NAME}")
_KEYWORD = re.compile(rf"(?:(\w+)\.)?__init__\(\) got an unexpected keyword argument '{_NAME}")
_KEYWORD_OF_FUNCTION = re.compile(rf"TypeError: (\w+)\(\) got an unexpected keyword argument '{_NAME}")
_USUAL_ALIASES = {"np": "numpy", "numpy": "numpy", "torch": TORCH, "F": "torch.nn.functional"}
_CALLBACK = re.compile(r"TypeError: (?:(\w+)\.__init__|(\w+))\(\) (?:takes|missing)")
_UNUSED_SETTING = re.compile(r"are not used by the model: \['(\w+)'")
_IMPORTED_FROM = re.compile(
    r"cannot import name '\w+' from (?:partially initialized module )?'(\w+)' "
    r"(?:\(most likely due to a circular import\) )?\((.+?)([/\\]__init__)?\.py\)"
)
_OF_DATASETS = re.compile(r"No module named 'datasets\.(\w+)|cannot import name '(\w+)' from 'datasets' ")
# Little code that still runs is older than the tables of these modules.
_WELL_TABLED = re.compile(r"numpy|torch(?:\.(?:nn|nn\.functional|optim|utils\.data))?")
# A model's files give a configuration its members, and Variable had a tensor's before the table begins.
_MEMBERS_NOT_TABLED = re.compile(r"\w*Config|Variable")
# These have an Adam, a Conv2d and a Trainer of their own.
_OTHER_FRAMEWORK = re.compile(r"keras|tensorflow|\btf\.|paddle|flax")
_TAKE_ANY_OBJECT = {TORCH, "torchvision", "numpy", "pandas", "PIL"}
_IF_NOT_YOURS = (
    "If the code is somebody else's, update it, or install exactly what it pins: it may be written for a "
    "fork, or for a release before or after those."
)


def never_there(failure: Failure) -> Advice | None:
    """The application uses a name that no release has had."""
    if not failure.in_application or "transformers_modules" in failure.frames[-1].path:
        return None
    return _in_module(failure) or _in_class(failure) or _in_function(failure)


def wrong_module(failure: Failure) -> Advice | None:
    """No release has the name in that module, but a module below it has."""
    imported = _IMPORTED.search(failure.line)
    if imported is None or failure.package:
        return None
    name, module = imported.groups()
    table = table_for_module(module)
    if table is None or table.name(module, name):
        return None
    homes = table.modules_with(name, table.newest)
    homes = [home for home in homes if home.startswith(f"{module}.") and "._" not in home]
    if not homes:
        return None
    home = min(homes, key=lambda home: (home.count("."), len(home)))
    return Advice(
        f"Write `from {home} import {name}`. {_IF_NOT_YOURS}",
        f"No {_release_of(table)} has {module}.{name}, but {home} has that name.",
        Cause.NOT_COMPATIBILITY,
    )


def _in_module(failure: Failure) -> Advice | None:
    attribute = _IN_MODULE.search(failure.line)
    if named := attribute or _SUBMODULE.search(failure.line):
        module, name = named.groups()
    elif named := _IMPORTED.search(failure.line):
        name, module = named.groups()
    else:
        return None
    table = table_for_module(module)
    if table is None or table.name(module, name):
        return None
    # A model may be newer than the table, and named much like an older one.
    is_model = not attribute or table.distribution in ("transformers", "diffusers")
    names = table.newest_names(f"{module}:")
    if is_model:
        names = [other for other in names if abs(len(other) - len(name)) <= 1]
    close = [other for other in names if other.lower() == name.lower()]
    close = close or get_close_matches(name, names, n=1, cutoff=0.88 if is_model else 0.8)
    if close or (attribute and _WELL_TABLED.fullmatch(module)):
        return _correction(f"No {_release_of(table)} has {module}.{name}", module, close)
    return None


def _in_class(failure: Failure) -> Advice | None:
    keyword = _KEYWORD.search(failure.line)
    named = keyword or _MEMBER.search(failure.line)
    if named is None or _OTHER_FRAMEWORK.search(failure.surroundings):
        return None
    class_, name = named[1] or called_class(failure), named[2]
    tables = tables_for(failure, class_)
    if class_ in load_lists()["library_classes"]:
        tables += filter(None, [load_table(TORCH)])
    tables = [table for table in tables if table.class_(class_)]
    had = [table.member(class_, name) or table.parameter(f"{class_}.__init__", name) for table in tables]
    # A table does not know the bases that come from another package.
    torch = load_table(TORCH)
    if torch and tables and tables[0] is not torch and not keyword:
        had.append(torch.member("Module", name))
    if not tables or any(had):
        return None
    close = get_close_matches(name, tables[0].newest_members(class_), n=1, cutoff=0.84)
    release = _release_of(tables[0])
    if keyword:
        # The tables leave out the parameters that never changed.
        return _correction(f"{class_} takes no {name}, and no {release} added or dropped it", class_, close)
    if close or not _MEMBERS_NOT_TABLED.fullmatch(class_):
        return _correction(f"No {release} has {class_}.{name}", class_, close)
    return None


def _in_function(failure: Failure) -> Advice | None:
    keyword = _KEYWORD_OF_FUNCTION.search(failure.line)
    if keyword is None:
        return None
    function, name = keyword.groups()
    call = re.search(rf"(?<![\w.])({'|'.join(_USUAL_ALIASES)})\.{function}\(", failure.source_line)
    module = _USUAL_ALIASES[call[1]] if call else ""
    table = table_for_module(module)
    if table is None or not table.name(module, function) or table.parameter(function, name):
        return None
    # Much code still runs on a torch from before the table, which only the version or the Python rules out.
    is_tabled = table.bit_of(failure.installed(TORCH)) or within(failure.setup.python or "", ">=3.9")
    if table.distribution == TORCH and not is_tabled:
        return None
    message = f"{module}.{function} takes no {name}, and no {_release_of(table)} added or dropped it"
    return _correction(message, f"{module}.{function}", [])


def _release_of(table: NameTable) -> str:
    return f"release of {table.distribution} from {table.releases[0]} to {table.releases[-1]}"


def _correction(message: str, owner: str, close: list[str]) -> Advice:
    if close:
        return Advice(
            f"Did you mean {owner}.{close[0]}?", f"{message}, so it looks misspelt.", Cause.NOT_COMPATIBILITY
        )
    fix = f"Correct that line by the documentation of {owner}. {_IF_NOT_YOURS}"
    return Advice(fix, f"{message}.", Cause.NOT_COMPATIBILITY)


def wrong_thing_passed(failure: Failure) -> Advice | None:
    """A library fails on an object or a function that the application gave it."""
    own = [frame.source for frame in failure.frames if frame.package is None]
    if not own or is_importing(failure.frames):
        return None
    if callback := _CALLBACK.search(failure.line):
        name = callback[1] or callback[2]
        is_passed = any(re.search(rf"[(,=] ?(?:\w+\.)*{name}[,)]", source) for source in own)
        if is_passed or name == "compute_metrics" or (callback[1] and _is_only_a_framework(failure)):
            step = f"Pass an instance, {name}(...), in place of the class."
            if not callback[1]:
                step = f"Give {name} the parameters that the traceback's last line passes, and no others."
            return Advice(
                f"{step} {{update}}",
                f"The application handed {name} to a library, which calls it with other arguments.",
                Cause.NOT_COMPATIBILITY,
            )
    member = _MEMBER.search(failure.line)
    if not (member and _is_only_a_framework(failure)):
        return None
    class_, name = member.groups()
    # An object that lacks a member of its own class was pickled by another release.
    tables = filter(None, map(load_table, failure.packages))
    if f"self.{name}" in failure.source_line or any(table.member(class_, name) for table in tables):
        return None
    return Advice(
        f"At the last line of your own code in the traceback, see where the {class_} comes from: pass an "
        f"object that has {name}, or give it one. {{update}}",
        f"The application passed a {class_} where something with {name} is expected.",
        Cause.NOT_COMPATIBILITY,
    )


def _is_only_a_framework(failure: Failure) -> bool:
    """Whether a single package lies below the application, so that no two can be out of step."""
    return len(failure.packages) == 1 and failure.packages[0] in _TAKE_ANY_OBJECT


def misspelt_setting(failure: Failure) -> Advice | None:
    """An argument of generate() that is close to one of its settings."""
    unused, table = _UNUSED_SETTING.search(failure.line), load_table("transformers")
    if not (unused and table) or table.member("GenerationConfig", unused[1]):
        return None
    close = get_close_matches(unused[1], table.newest_members("GenerationConfig"), n=1, cutoff=0.75)
    if not close:
        return None
    return Advice(
        f"Did you mean {close[0]}?", f"generate() has no setting {unused[1]}, so it looks misspelt."
    )


def name_clash(failure: Failure) -> Advice | None:
    """A module of the application has the name of a package, and Python took the wrong one."""
    return _clash_in_import(failure) or _clash_with_datasets(failure)


def _clash_in_import(failure: Failure) -> Advice | None:
    imported = _IMPORTED_FROM.search(failure.line)
    if imported is None:
        return None
    module, path, init_file = imported.groups()
    if "-packages" in path and module in load_lists()["folder_names"]:
        return Advice(
            f"Run from the application's top folder, or put that first on PYTHONPATH, and give its "
            f"{module} folder an __init__.py. Uninstall the other if you installed it by mistake.",
            f"An installed package called {module} probably hides the application's own module.",
            Cause.NOT_COMPATIBILITY,
        )
    if "-packages" not in path and is_on_the_index(distribution_of(module)):
        folder = dirname(re.sub(r"\\+", "/", path))
        # A package is a folder, so a single file of its name is not a clone of it.
        is_file = not init_file
        is_beside = any(dirname(frame.path) == folder for frame in failure.frames)
        if is_file or (is_beside and load_table(module)):
            return Advice(
                f"Rename the application's {module} in {folder or 'this folder'}, and delete the "
                "__pycache__ beside it.",
                f"The application's own {module} hides the installed package of that name.",
                Cause.NOT_COMPATIBILITY,
            )
    return None


def _clash_with_datasets(failure: Failure) -> Advice | None:
    """Many research repositories have a folder called datasets."""
    wanted, table = _OF_DATASETS.search(failure.line), load_table("datasets")
    if wanted and table and not failure.package and not table.name("datasets", wanted[1] or wanted[2]):
        return Advice(
            "Put an empty __init__.py in the application's datasets folder, and run from the folder above "
            "it or put that first on PYTHONPATH.",
            "No release of the package datasets has that name, so it probably hides the application's own "
            "folder of that name.",
            Cause.NOT_COMPATIBILITY,
        )
    return None
