"""Which lowering serves which kind of sub-function on which kind of target."""

from collections import defaultdict
from collections.abc import Callable

from relaxkit import extensions
from relaxkit.passes.graph import Expr, operator_name
from relaxkit.passes.lower.site import Site

Lowering = Callable[[Site], Expr]

LOWERINGS: defaultdict[tuple[str, str], list[Lowering]] = defaultdict(list)


def register_kernel(*kinds: str, target: str = "llvm") -> Callable[[Lowering], Lowering]:
    """Register `lower(site) -> Expr` for fusions of these kinds, or for plain operators of these names.

    It returns `site.call(...)`, or raises `Refusal` where its kernel would not pay. The latest goes first.
    """

    def decorate(lowering: Lowering) -> Lowering:
        extensions.note(lowering)
        for kind in kinds:
            LOWERINGS[operator_name(kind), target].insert(0, lowering)
        return lowering

    return decorate
