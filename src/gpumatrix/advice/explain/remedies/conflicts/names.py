"""A Python name that is not there: whose it is, and which releases have it."""

import re
from difflib import get_close_matches

from gpumatrix.advice.explain.failure import Advice, Failure
from gpumatrix.advice.explain.python_names import (
    NameTable,
    latest,
    load_table,
    oldest,
    table_for_module,
    tabled_packages,
)
from gpumatrix.advice.explain.remedies.conflicts.releases import Lookup, asker_of, move_to_release
from gpumatrix.advice.explain.text import first_match
from gpumatrix.model.families import TORCH

_IMPORT = re.compile(r"cannot import name '(?P<name>\w+)'(?: from '(?P<module>[\w.]+)')?")
_IN_MODULE = (
    re.compile(r"(?<!initialized )module '?(?P<module>[\w.]+)'? has no attribute '?(?P<name>\w+)"),
    re.compile(r"Can't get attribute '(?P<name>\w+)' on <module '(?P<module>[\w.]+)'"),
    re.compile(r"`?(?P<module>np)\.(?P<name>\w+)`? was removed in"),
    re.compile(r"Error: No (?P<module>[\w.]+) attribute (?P<name>\w+)"),
)
_NO_MODULE = re.compile(r"No module named '(\w+\.[\w.]+)'(?!; '[\w.]+' is not a package)")
_FROM_IMPORT = re.compile(r"from ([\w.]+) import \(?\s*(\w*)")
_MEMBER = re.compile(
    r"'(?:[\w.]+\.)?(\w+)' (?:object )?has no attribute '?(\w+)|(\w+) has no attribute (\w+)"
)
_UNEXPECTED = re.compile(r"([\w.]+)\(\) got an unexpected keyword argument '(\w+)'")
_REQUIRED = re.compile(r"([\w.]+)\(\) missing \d required (?:positional|keyword-only) arguments?: '(\w+)'")
_TOO_MANY = re.compile(r"(\w+)\.(\w+)\(\) takes [\w ]+ positional arguments? but \d+ were given")
_MODEL_TYPE = re.compile(r"has model type `?([\w-]+)`? but Transformers|KeyError: '([\w-]+)'")
# A model's own code derives its classes from these, and so inherits what they gain and lose.
_BASES = (
    (
        re.compile(r"\w+(ForCausalLM|ForConditionalGeneration|LMHeadModel)"),
        ("PreTrainedModel", "GenerationMixin"),
    ),
    (re.compile(r"\w+TokenizerFast"), ("PreTrainedTokenizerFast",)),
    (re.compile(r"\w+Tokenizer"), ("PreTrainedTokenizer",)),
    (re.compile(r"\w+Trainer"), ("Trainer",)),
    (re.compile(r"\w+Model"), ("PreTrainedModel",)),
    (re.compile(r"\w+(Arguments|Config)"), ("TrainingArguments",)),
)
# Applications have classes called Encoder or Attention too. Few share a name as long as DynamicCache.
DISTINCTIVE_NAME = re.compile(r"(?=\w{10})(?:[A-Z]\w*[a-z0-9][A-Z]|_?[a-z]+_)|[A-Z]{3}\w{6}|Accelerator")
# Where the name of a class does not, a member as long as all_tied_weights_keys tells what it derives from.
_TELLING_MEMBER = re.compile(r"(?=\w{18})_?[a-z]+(?:_[a-z0-9]+){2,}")
_MAY_DERIVE = re.compile(r"Model|Tokenizer|LM|For[A-Z]")
_OWN_CLASS = re.compile(r"(?!NoneType|Namespace|\w*DataParallel)[A-Z]")
# A Trainer passes these on from the application's data, in any release.
_IN_A_BATCH = ("input_ids", "attention_mask", "token_type_ids", "labels", "pixel_values")
_NEVER_PICKLED = re.compile(r"Tokenizer|Cache|Trainer|Accelerator")
_MAX_HOMES = 40
_CALLED_CLASS = re.compile(r"\b([A-Z]\w+)\(")
_SHORTEST_TELLING_NAME = 5


def missing_name(failure: Failure) -> Advice | None:
    for look_up in (_in_module, _module, _member, _parameter, _outgrown_override, _model_type):
        found = look_up(failure)
        if found and found.releases:
            return move_to_release(found, failure)
    return None


def _in_module(failure: Failure) -> Lookup | None:
    match = first_match((_IMPORT, *_IN_MODULE), failure.line)
    if match is None:
        return None
    statement = _FROM_IMPORT.search(failure.source_line)
    module = match["module"] or (statement[1] if statement else "")
    module, name = "numpy" if module == "np" else module, match["name"]
    table = table_for_module(module)
    if table is None:
        return None
    return _look_up_name(table, module, name)


def _look_up_name(table: NameTable, module: str, name: str) -> Lookup:
    new_home = _new_home(table, module, name)
    return Lookup(table, f"{module}.{name}", table.name(module, name), in_later_releases=new_home)


def _module(failure: Failure) -> Lookup | None:
    match = _NO_MODULE.search(failure.line)
    table = table_for_module(match[1]) if match else None
    if not (match and table):
        return None
    statement = _FROM_IMPORT.search(failure.source_line)
    if statement and statement[1].startswith(match[1]) and table.name(statement[1], statement[2]):
        return _look_up_name(table, statement[1], statement[2])
    return Lookup(table, match[1], table.module(match[1]))


def _new_home(table: NameTable, module: str, name: str) -> str:
    """The module that has the name in the first release after it left this one."""
    releases = table.name(module, name)
    # _six only passed on Python's own names, and so does any module that has them now.
    # Each of torchvision's models has its own model_urls and the like.
    if not releases or releases & table.newest or module.startswith(("torch._six", "torchvision.models")):
        return ""

    def distance(other: str) -> tuple[bool, int, int]:
        shared = len(set(other.split(".")) & set(module.split(".")))
        return "._" in other, -shared, other.count(".")

    homes = table.modules_with(name, latest(releases) << 1)
    # Among many, most have only imported it.
    if not (0 < len(homes) < _MAX_HOMES and len(name) >= _SHORTEST_TELLING_NAME):
        return ""
    return f"import it from {min(homes, key=distance)}"


def tables_for(failure: Failure, name: str) -> list[NameTable]:
    """The tables in which a bare name may be looked up: those of the traceback's packages come first."""
    packages = [package for package in failure.packages if package in tabled_packages()]
    if name == "Tensor" or re.search(
        rf"\b(torch|nn|F|optim)\.[\w.]*{name}\b", failure.source_line + failure.line
    ):
        packages.append(TORCH)
    if name == "Trainer" and ("super()" in failure.source_line or "Trainer.__init__() got" in failure.line):
        packages.append("transformers")
    if DISTINCTIVE_NAME.match(name):
        packages += ["transformers", *tabled_packages()]
    return [table for table in map(load_table, dict.fromkeys(packages)) if table]


def called_class(failure: Failure) -> str:
    """Before Python 3.10 a TypeError does not name the class, so it is read from the source line."""
    called = _CALLED_CLASS.search(failure.source_line)
    return called[1] if called else ""


def _presumed_bases(class_: str) -> tuple[str, ...]:
    return next((bases for pattern, bases in _BASES if pattern.fullmatch(class_)), ())


def _member(failure: Failure) -> Lookup | None:
    match = _MEMBER.search(failure.line)
    if match is None:
        return None
    class_, name = filter(None, match.groups())
    for table in tables_for(failure, class_):
        releases, exists = table.member(class_, name), table.class_(class_)
        if not (releases and exists & ~releases):
            continue
        # A release knows its own members, so an object that lacks one was pickled by an earlier release.
        if asker_of(failure) == table.distribution and exists & (oldest(releases) - 1):
            instead = f"set {name} on the loaded object, or save only its state_dict and build it anew"
            return Lookup(table, f"{class_}.{name}", releases, must_lack=True, in_later_releases=instead)
        return Lookup(table, f"{class_}.{name}", releases, may_be_pickled=not _NEVER_PICKLED.search(class_))
    return _inherited_member(class_, name, failure)


def _inherited_member(class_: str, name: str, failure: Failure) -> Lookup | None:
    if "transformers" not in failure.packages and not DISTINCTIVE_NAME.match(name):
        return None
    table = load_table("transformers")
    bases = _presumed_bases(class_)
    may_derive = _MAY_DERIVE.search(class_) or (
        asker_of(failure) == "transformers" and _OWN_CLASS.match(class_)
    )
    if class_.endswith("Config") and asker_of(failure) == "transformers":
        bases = (*bases, "PretrainedConfig")
    if not bases and may_derive and _TELLING_MEMBER.fullmatch(name):
        bases = ("PreTrainedModel", "PreTrainedTokenizerBase", "PreTrainedTokenizer")
    for base in bases:
        releases = table.member(base, name) if table else 0
        if not (table and releases and table.class_(base) & ~releases):
            continue
        # A release that reads a member which it added itself fails on classes that were written before.
        last = latest(table.class_(base))
        # A trainer inherits every member, whereas models and tokenizers replace the code that sets them.
        inherits_all = base == "Trainer"
        reads_it_itself = bool(releases & last) and (
            asker_of(failure) == "transformers" or not (failure.frames or inherits_all)
        )
        if reads_it_itself or not releases & last or (inherits_all and not failure.in_application):
            return Lookup(table, f"{base}.{name}", releases, must_lack=reads_it_itself)
    return None


def _parameter(failure: Failure) -> Lookup | None:
    unexpected = _UNEXPECTED.search(failure.line)
    match = unexpected or _REQUIRED.search(failure.line)
    if match is None:
        return None
    function, name = ".".join(match[1].split(".")[-2:]), match[2]
    if function == "__init__" and (called := called_class(failure)):
        function = f"{called}.__init__"
    if unexpected and (found := _of_a_trainer(function, name, failure)):
        return found
    class_, _, method = function.rpartition(".")
    innermost = failure.frames[-1] if failure.frames else None
    caller = load_table(innermost.package) if innermost and innermost.package else None
    for table in tables_for(failure, class_ or method):
        releases = table.parameter(function, name)
        # A package does not call its own method wrongly, so that method is somebody's copy or patch.
        is_copy = table is caller and class_ != "" and method not in ("__init__", "from_pretrained")
        if releases and not is_copy:
            renamed = get_close_matches(name, table.newest_names(f"{function}("), n=1, cutoff=0.75)
            instead = f"pass {renamed[0]}" if renamed else "leave that argument out, or use its successor"
            is_gone = unexpected and not releases & table.newest
            return Lookup(
                table,
                f"{function}({name}=...)",
                releases,
                must_lack=not unexpected,
                in_later_releases=instead if is_gone else "",
            )
    if not unexpected or method == "__init__" or name in _IN_A_BATCH:
        return None
    library = caller or (load_table("transformers") if _presumed_bases(class_) else None)
    return _passed_to_override(library, method, name) if library else None


def _of_a_trainer(function: str, name: str, failure: Failure) -> Lookup | None:
    """Lightning's Trainer shares its name with many others, but the arguments that it dropped tell it."""
    table = load_table("pytorch_lightning")
    may_be_one = function == "Trainer.__init__" or (function == "__init__" and not failure.frames)
    releases = table.parameter("Trainer.__init__", name) if table and may_be_one else 0
    if not (table and releases) or "transformers" in failure.packages:
        return None
    if releases & table.newest and not re.search(r"\b(?:pl|L|\w*lightning)\.Trainer", failure.source_line):
        return None
    return Lookup(table, f"Trainer.__init__({name}=...)", releases)


def _passed_to_override(table: NameTable, method: str, name: str) -> Lookup | None:
    """The library passes a new argument to a method that the application has overridden."""
    added = [table.parameter(owner, name) for owner in table.methods_with(method, name)]
    added = [releases for releases in added if releases and not releases & table.first]
    if not added:
        return None
    first = min(oldest(releases) for releases in added)
    return Lookup(
        table,
        f"{method}({name}=...)",
        table.all & ~(first - 1),
        must_lack=True,
        in_later_releases=f"accept {name} there",
    )


def _outgrown_override(failure: Failure) -> Lookup | None:
    """transformers passes one more argument than a subclass's older copy of its method takes."""
    match = _TOO_MANY.search(failure.line)
    table = load_table("transformers")
    if not (match and table) or match[2] == "__init__" or (failure.frames and not asker_of(failure)):
        return None
    installed = table.bit_of(failure.installed(table.distribution)) or table.newest
    for base in _presumed_bases(match[1]):
        added = table.added_parameters(f"{base}.{match[2]}")
        present = [name for name, releases in added.items() if releases & installed]
        if present:
            name = max(present, key=lambda name: oldest(added[name]))
            instead = f"accept {name} in {match[1]}.{match[2]}, or upgrade the package that defines it"
            return Lookup(
                table,
                f"{base}.{match[2]}({name}=...)",
                added[name],
                must_lack=True,
                in_later_releases=instead,
            )
    return None


def _model_type(failure: Failure) -> Lookup | None:
    match = _MODEL_TYPE.search(failure.line)
    table = load_table("transformers")
    if not (match and table) or (match[2] and "configuration_auto" not in failure.surroundings):
        return None
    model = match[1] or match[2]
    return Lookup(
        table, f"the model type {model}", table.module(f"transformers.models.{model.replace('-', '_')}")
    )
