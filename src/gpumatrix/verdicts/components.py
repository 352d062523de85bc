"""Which probes a finding bears on. Findings name components, and each probe declares those that it needs."""

from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from gpumatrix.model.families import family_of
from gpumatrix.probes.registry import NAMES, PROBES

IMPORTS = "imports"  # this probe loads every package, and stands in for what has no probe of its own
_LOADING = "import"
_FAMILY_PROBES = tuple(name for name in PROBES if name not in NAMES)


class ProbeScope(NamedTuple):
    """The probes among which one stack's findings are divided."""

    probes: tuple[str, ...] = NAMES  # with the families' own probes that apply, in the order of the probes
    unprobed: frozenset[str] = (
        frozenset()
    )  # components for which `imports` stands in, although one needs them


GENERAL_SCOPE = ProbeScope()


def using(distribution: str) -> tuple[str, ...]:
    """The component for computing with a distribution."""
    return (family_of(distribution).name,)


def importing(distribution: str) -> tuple[str, ...]:
    """The component for loading a distribution at all."""
    return (f"{family_of(distribution).name}/{_LOADING}",)


def family_in(component: str) -> str:
    return component.partition("/")[0]


def is_loading(component: str) -> bool:
    return component.partition("/")[2] == _LOADING


def is_whole_package(component: str) -> bool:
    """A component with a slash is one feature, but a package that cannot be imported loses them all."""
    return "/" not in component or is_loading(component)


def is_optional_feature(component: str) -> bool:
    family, _, name = component.partition("/")
    return any(feature.name == name for feature in family_of(family).features)


def declares_needs(probe: str) -> bool:
    return probe == IMPORTS or bool(families_needed_by(probe))


@cache
def families_needed_by(probe: str) -> frozenset[str]:
    """Empty also for a probe that a stored plan names and this gpumatrix does not have."""
    if probe not in PROBES:
        return frozenset()
    return frozenset(map(family_in, PROBES[probe].needs))


@lru_cache(maxsize=4096)
def _probes_that_need(component: str, among: tuple[str, ...]) -> tuple[str, ...]:
    """A fault of a whole package stops each of its features, and a fault of one feature stops no other."""
    family = family_in(component)
    if component == family or is_loading(component):
        return tuple(name for name in among if family in families_needed_by(name))
    return tuple(name for name in among if component in PROBES[name].needs)


def has_no_probe(component: str, scope: ProbeScope) -> bool:
    """Whether only the `imports` probe covers this component. An import does not show that it works."""
    if is_loading(component):
        return False
    return component in scope.unprobed or not _probes_that_need(component, scope.probes)


def outlasts_a_pass(component: str, scope: ProbeScope) -> bool:
    """Whether an error about it stands although the probes pass, because they try too little of it."""
    return has_no_probe(component, scope) or family_of(component).probe_is_partial


@lru_cache(maxsize=4096)
def affected_probes(components: tuple[str, ...], scope: ProbeScope = GENERAL_SCOPE) -> tuple[str, ...]:
    """In the order of the probes. Empty for no components, which in a finding means every probe."""
    affected: set[str] = set()
    for component in components:
        affected.update(_probes_that_need(component, scope.probes))
        if is_loading(component) or has_no_probe(component, scope):
            affected.add(IMPORTS)
    return tuple(name for name in scope.probes if name in affected)


def scope_of(applying: Collection[str], named: Iterable[str] = ()) -> ProbeScope:
    """`applying` are the built-in probes that apply. `named` must work, whether or not one tries them."""
    probes = NAMES + tuple(name for name in _FAMILY_PROBES if name in applying)
    return ProbeScope(probes, _unprobed_components(named, applying))


def _unprobed_components(named: Iterable[str], applying: Collection[str]) -> frozenset[str]:
    """What the user asked for and no probe can try in this stack, such as a triton without torch.

    Each such package is held to what its first probe would have needed of it, but for optional features.
    """
    components = set()
    for distribution in named:
        family = family_of(distribution).name
        probes = _probes_that_need(family, NAMES)
        if probes and not any(probe in applying for probe in probes):
            components.add(family)
            for need in PROBES[probes[0]].needs:
                if family_in(need) == family and not is_optional_feature(need):
                    components.add(need)
    return frozenset(components)


def is_untried_feature(component: str, scope: ProbeScope) -> bool:
    """Whether it is an optional feature of a package that the user asked for and no probe can try."""
    return is_optional_feature(component) and family_in(component) in scope.unprobed
