"""What pickles of our layers and of converted models hold.

Stored files name `ck_py.torch._stored.restore`, so it keeps its place and its arguments.
"""

from typing import Any

from .. import ArgumentError

FORMAT = 1


def check_format(found: object) -> None:
    if found != FORMAT:
        raise ArgumentError(
            f"this model was saved in ck_py.torch's format {found}, and this release reads format "
            f"{FORMAT}; upgrade ck_py"
        )


def restore(found: int, original: type, deferring: bool, fuse: bool) -> Any:
    """An empty module that converts itself once it has its state.

    No code is stored: the fusions are proven afresh against the class as it is when loaded.
    """
    from ._adapt import awaiting_state

    check_format(found)
    return awaiting_state(original, deferring, fuse)
