"""What was worked out for earlier calls, found again by one check of their tensors."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from ..._arrays.pytorch import guard_of
from ..._binding.plan import PlanCache
from ..._settings import host_setting
from .._specialise import specialise
from .norm import Tensors

_Value = TypeVar("_Value")
_Recogniser = Callable[[Tensors], bool]

# Of calls with one key, which differ in device, dtype, layout or mode. The latest is first.
_MOST_ALIKE = 32


class Known(PlanCache[list[tuple[_Recogniser, _Value]]]):
    def find(self, settings: Hashable, tensors: Tensors) -> _Value | None:
        try:
            for is_like, value in self[tensors[0].shape, settings, host_setting()]:
                if is_like(tensors):
                    return value
        except (KeyError, AttributeError, TypeError, RuntimeError):
            pass  # a new call, or not a dense tensor, or no activation
        return None

    def note(self, settings: Hashable, tensors: Tensors, value: _Value) -> None:
        self.note_under((tensors[0].shape, settings, host_setting()), tensors, value)

    def note_under(self, key: Hashable, tensors: Tensors, value: _Value) -> None:
        if is_like := _recogniser(tensors):
            self.put(key, [(is_like, value), *self.get(key, ())][:_MOST_ALIKE])


def _recogniser(tensors: Tensors) -> _Recogniser | None:
    """Tells tensors that are like these, and None where these are, in one step."""
    guard = guard_of([tensor for tensor in tensors if tensor is not None])
    absent = [f"given[{n}] is None" for n, tensor in enumerate(tensors) if tensor is None]
    present = [f"given[{n}]" for n, tensor in enumerate(tensors) if tensor is not None]
    tests = [f"len(given) == {len(tensors)}", *absent, f"guard({', '.join(present)})"]
    return guard and specialise(
        "is_like(given)", [f"return {' and '.join(tests)}"], {"guard": guard}
    )
