"""Whether the files that decide a verdict were read, and whether anything in a stack would use a GPU.

Finding nothing wrong does not earn `expected`. These findings say what is missing for it.
"""

from collections.abc import Iterable, Iterator

from gpumatrix.formatting import join_with_and
from gpumatrix.model.facts import StackFacts
from gpumatrix.model.families import TORCH, family_of, gpu_build_of, is_described, is_plain
from gpumatrix.model.stack import AUTO, AXIS_DISTRIBUTIONS
from gpumatrix.model.verdict import Cause, ComponentFinding, Finding, Severity
from gpumatrix.verdicts.components import importing, using
from gpumatrix.verdicts.nvidia import is_toolkit_wheel
from gpumatrix.verdicts.requirements import needs


def _open_question(message: str, components: Iterable[str] = (), fix: str = "") -> ComponentFinding:
    return ComponentFinding(Cause.UNKNOWN, Severity.WARNING, message, "", fix, tuple(components))


def _title(name: str, version: str) -> str:
    return name if version == AUTO else f"{name} {version}"


def unread(facts: StackFacts) -> Iterator[ComponentFinding]:
    """One finding for each axis of a matrix, and one for all other packages."""
    titles = []
    components: list[str] = []
    for name, version in facts.unread.items():
        if name in AXIS_DISTRIBUTIONS and version == AUTO:
            yield _open_question(f"the release of {name} is not known", importing(name))
        elif name in AXIS_DISTRIBUTIONS:
            yield _open_question(f"{name} {version} has not been read", importing(name))
        elif not is_toolkit_wheel(name):
            titles.append(_title(name, version))
            components += importing(name)
    if titles:
        verb = "has" if len(titles) == 1 else "have"
        yield _open_question(f"{join_with_and(titles)} {verb} not been read", components)


def doubts_on_any_gpu(facts: StackFacts) -> Iterator[ComponentFinding]:
    builds_without_cuda = [*_cpu_builds(facts), *_missing_gpu_parts(facts)]
    yield from builds_without_cuda
    unbuilt = list(_unbuilt_sources(facts))
    yield from unbuilt
    # An sdist may well compile GPU code, so beside one it is not known that nothing uses a GPU.
    if not builds_without_cuda and not unbuilt:
        yield from _nothing_uses_a_gpu(facts)


def _computes_on_a_gpu(facts: StackFacts) -> bool:
    """A torch that only some other pin implies, in a release that nobody knows, does not count."""
    for name in facts.versions:
        if family_of(name).computes and (name in facts.named or name not in facts.unread):
            return True
    for wheel in facts.wheels:
        has_device_code = any(library.shapes for library in wheel.libraries)
        if has_device_code and not family_of(wheel.name).kernels_are_optional:
            return True
    return False


def _cpu_builds(facts: StackFacts) -> Iterator[ComponentFinding]:
    for name, version in facts.versions.items():
        gpu_build = gpu_build_of(name)
        if (
            gpu_build
            and name in facts.named
            and gpu_build not in facts.versions
            and not _is_required(name, facts)
        ):
            # Beside something else that may use the GPU, it is usually meant for the CPU.
            is_alone = not _computes_on_a_gpu(facts) and facts.unread.keys() <= {name}
            yield ComponentFinding(
                Cause.CPU_BUILD,
                Severity.ERROR if is_alone else Severity.WARNING,
                f"{_title(name, version)} is the build without CUDA",
                fix=f"for the GPU, install {gpu_build} in its place",
                components=using(name),
            )


def _is_required(name: str, facts: StackFacts) -> bool:
    """faster-whisper requires the CPU build of ONNX Runtime, and computes with something else."""
    for wheel in facts.wheels:
        if family_of(wheel.name).computes_with and name in needs(wheel.requires, facts.python):
            return True
    return False


def _missing_gpu_parts(facts: StackFacts) -> Iterator[ComponentFinding]:
    """A package such as jax has its GPU code in another distribution, which only an extra brings."""
    for name, version in facts.versions.items():
        family = family_of(name)
        if not (family.gpu_extras and name == family.name and name in facts.named):
            continue
        if any(distribution in facts.versions for distribution in family.distributions):
            continue
        lacking = family.distributions[0]
        if _predates_its_gpu_part(name, facts):
            message = f"{_title(name, version)} is older than {lacking}, and its kernels have not been read"
            yield _open_question(message, using(name), f"use a newer {name}, or run `gpumatrix doctor` there")
            continue
        message = f"{_title(name, version)} has no GPU code of its own, and the stack lacks {lacking}"
        # No version is named, since this release may lack its GPU part. An installer keeps one that has it.
        with_extra = f"{name}[{family.gpu_extras[0]}]"
        fix = f'install "{with_extra}"; in a matrix, list the packages that this extra brings'
        # An unread part may hold it. Beside something else that computes, it may be meant for the CPU.
        if facts.unread.keys().isdisjoint(family.parts) and not _computes_on_a_gpu(facts):
            yield ComponentFinding(Cause.CPU_BUILD, Severity.ERROR, message, "", fix, using(name))
        else:
            yield _open_question(message, using(name), fix)


def _predates_its_gpu_part(name: str, facts: StackFacts) -> bool:
    """No extra of an early sglang brings a distribution of its family, so none can be advised."""
    family = family_of(name)
    for wheel in facts.wheels:
        if wheel.name == name and wheel.requires:
            required = needs(wheel.requires, facts.python, extras=frozenset(family.gpu_extras))
            return not any(other != name and family_of(other).name == name for other in required)
    return False


def _unbuilt_sources(facts: StackFacts) -> Iterator[ComponentFinding]:
    """An sdist shows its requirements, and not what it will compile or download."""
    built = {wheel.name for wheel in facts.wheels if not wheel.sdist}
    for wheel in facts.wheels:
        is_opaque = wheel.name not in built and not is_described(wheel.name) and not is_plain(wheel.name)
        if is_opaque and wheel.name in facts.named:
            message = f"{wheel.title} is an sdist, so its GPU code is not known before it is built"
            fix = (
                "give the address of a finished wheel; in a matrix, have it built and read with "
                f"{wheel.name}: {{version: {wheel.version}, build-requires: [setuptools]}}"
            )
            yield _open_question(message, using(wheel.name), fix)


def _nothing_uses_a_gpu(facts: StackFacts) -> Iterator[ComponentFinding]:
    if facts.concluded or not facts.is_known or _computes_on_a_gpu(facts):
        return
    for name in facts.unread:
        if not is_toolkit_wheel(name) and not is_plain(name) and name != TORCH:
            return  # This unread package may well use a GPU, and it has its own finding.
    for finding in facts.findings:
        if isinstance(finding, Finding) and finding.is_open_question:
            return  # The source of the facts has already said that it found too little.
    yield _open_question(
        "none of these pins decides whether a GPU works",
        fix="also name the package that computes on it, such as torch or onnxruntime-gpu",
    )
