"""Running a module with other tensors in the places of its parameters, as `torch.func.functional_call` does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn

Places = list[tuple[dict[str, Any], str, Tensor]]
"""For each parameter: its module's table of parameters, its name there, and the tensor to put there."""


def parameter_places(module: nn.Module) -> Places:
    tables = (part._parameters for part in module.modules())
    return [(table, name, weight) for table in tables for name, weight in table.items() if weight is not None]


@contextmanager
def filled(places: Sequence[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Put each value into its table under its name, and afterwards leave the tables as they were."""
    originals = [table.get(name) for table, name, _ in places]
    for table, name, value in places:
        table[name] = value
    try:
        yield
    finally:
        for (table, name, _), original in zip(places, originals, strict=True):
            table[name] = original
            if original is None:
                del table[name]


def substituted(module: nn.Module, substitute: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Put `substitute(weight)` in the place of each weight, unless it is sharded or quantized. Ties are kept."""
    once = cache(substitute)
    places = [(table, name, w) for table, name, w in parameter_places(module) if type(w) is nn.Parameter]
    return filled([(table, name, once(w)) for table, name, w in places if once(w) is not w])
