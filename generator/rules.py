"""How a spec says which rule it breaks."""

from collections.abc import Collection


class SpecError(ValueError):
    """A target, kernel, tile or instance name that cannot be built."""


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise SpecError(rule)


def require_one_of(name: str, value: object, choices: Collection[str]) -> None:
    require(
        isinstance(value, str) and value in choices,
        f"{name} is {value!r}; it must be one of {', '.join(choices)}",
    )


def require_count(name: str, value: object, most: int) -> None:
    require(
        type(value) is int and 1 <= value <= most,
        f"{name} is {value!r}; it must be a whole number from 1 to {most}",
    )


def require_pair(name: str, value: object, most: int) -> None:
    if not isinstance(value, tuple) or len(value) != 2:
        raise SpecError(f"{name} is {value!r}; it must be a pair, (reduced, kept)")
    for side, count in zip(("reduced", "kept"), value, strict=True):
        require_count(f"the {side} side of {name}", count, most)


def is_power_of_two(value: int) -> bool:
    return value & (value - 1) == 0
