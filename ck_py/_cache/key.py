"""A digest of all the sources that can affect a part, and of no others."""

import hashlib
import os
import platform
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from .._settings import source_root
from ..generator import Target, catalog

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def digest(words: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(words).encode()).hexdigest()[:16]


def source_key(target: Target, part: str) -> str:
    kinds = ("core", "runtime", "kernels") if part == "library" else (_kind_of(part),)
    # The catalog counts by its names, so that a new tile rebuilds only its own kernel.
    listed = (i.name for i in catalog(target) if part in ("library", "core", i.kernel.name))
    sources = (_sources_digest(target, kind) for kind in kinds)
    return digest((platform.machine(), str(target), part, *sources, *listed))


def _kind_of(part: str) -> str:
    return part if part in ("core", "runtime") else "kernels"


@cache
def _sources_digest(target: Target, kind: str) -> str:
    files = sorted(_with_includes(_inputs(target, kind)))
    return digest(f"{path.relative_to(source_root())} {_read(path)[0]}" for path in files)


def _inputs(target: Target, kind: str) -> Iterator[Path]:
    root = source_root()
    templates = root / "templates"
    other_backend = "gpu" if target.backend == "cpu" else "cpu"
    for path in (root / "generator").glob("*.py"):
        if not path.name.startswith(f"{other_backend}_") and not path.stem.endswith("catalog"):
            yield path
    yield from (root / "build").glob("[!.]*.*")
    yield root / "build" / "platforms" / f"{target.platform}.cmake"
    yield from templates.glob("*.j2")
    if kind == "core":
        for path in (templates / "core").glob("*.cpp"):
            if not path.name.startswith(f"{other_backend}_"):
                yield path
        return
    if target.platform == "emulator":
        yield from (templates / "emulator").rglob("[!.]*")
    if kind == "runtime":
        name = "emulator" if target.platform == "emulator" else target.backend
        yield templates / "runtime" / f"{name}.cpp"
    else:
        yield from (templates / target.backend).rglob("[!.]*")


def _with_includes(paths: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    pending = [path for path in paths if path.is_file()]
    while pending:
        path = pending.pop()
        if path not in found:
            found.add(path)
            pending.extend(_read(path)[1])
    return found


@cache
def _read(path: Path) -> tuple[str, tuple[Path, ...]]:
    """A file's digest, and those of our files that it includes."""
    content = path.read_bytes()
    templates = source_root() / "templates"
    candidates = (
        Path(os.path.normpath(folder / name.decode()))
        for name in _INCLUDE.findall(content)
        for folder in (path.parent, templates, templates / "include")
    )
    return hashlib.sha256(content).hexdigest(), tuple(c for c in candidates if c.is_file())
