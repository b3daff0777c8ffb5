"""The cache on disk: v1/FLAVOR/PART-KEY/ holds a part's files and their manifest."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._devices import driver_major
from .._errors import BuildError
from .._locks import locked
from .._settings import cache_folder, is_set, logger, runs_on_host
from ..generator import SpecError, Target
from . import cmake, toolchain
from .flavor import Flavor, supported_cpu_levels
from .key import digest, source_key, sources_have_changed

_FORMAT = 1
_MANIFEST = "manifest.json"
_OLDEST_CUDA = 11


def root() -> Path:
    return cache_folder() / f"v{_FORMAT}"


def obtain(flavor: Flavor, parts: Sequence[str], instances: Sequence[str] = ()) -> list[Path]:
    """The shared object of each part. Those that are missing are built, in one run of CMake."""
    if flavor.target.platform == "hip" and "core" in parts and len(parts) > 1:
        obtain(flavor, ["core"])  # Alone it takes the host's compiler, which is far quicker.
    found = {part: _find(flavor, part, instances) for part in parts}
    missing = sorted(part for part, path in found.items() if path is None)
    built = _build_missing(flavor, missing, instances) if missing else {}
    return [found[part] or built[part] for part in parts]


def find_library(flavor: Flavor) -> tuple[Flavor, Path] | None:
    """A whole library that serves `flavor`, perhaps among other architectures."""
    for candidate in (flavor, *_wider_flavors(flavor)):
        if path := _find(candidate, "library", ()):
            return candidate, path
    return None


def find_instance(flavor: Flavor, name: str) -> Path | None:
    """A module of users' instances that has this one."""
    prefix = _entry_name(flavor, "instances", ())
    for usable in _usable_flavors(flavor):
        for entry in sorted((root() / usable.name).glob(f"{prefix}-*/")):
            names = _read_manifest(entry).get("instances", ())
            if name in names and (path := _find(flavor, "instances", names)):
                return path
    return None


def _wider_flavors(flavor: Flavor) -> Iterator[Flavor]:
    target = flavor.target
    if runs_on_host(target):
        return
    for folder in sorted(root().glob(f"{target.platform}-*-*")):
        architectures = tuple(folder.name.split("-")[1:])
        if set(architectures) >= set(target.architectures):
            with suppress(SpecError):
                yield replace(flavor, target=Target(target.platform, architectures))


def _usable_flavors(flavor: Flavor) -> list[Flavor]:
    """Where nothing can be compiled, binaries from a machine with an older CPU will do."""
    levels = supported_cpu_levels()
    can_build = not is_set("CK_PY_NO_BUILD") and toolchain.find("c++")
    if flavor.cpu_level != levels[0] or can_build:
        return [flavor]
    return [replace(flavor, cpu_level=level) for level in levels]


def _entry_name(flavor: Flavor, part: str, instances: Sequence[str]) -> str:
    name = f"{part}-{source_key(flavor.target, part)}"
    if instances and part in ("library", "instances"):
        name += f"-{digest(sorted(instances))}"
    return name


def _runtime_suffixes(flavor: Flavor, part: str) -> Iterator[str]:
    """The GPU runtimes whose binaries work here, best first."""
    if flavor.target.platform == "cuda" and part != "core":
        # Each binary carries its CUDA runtime, which needs a driver no older than itself.
        yield from (f"-cuda{major}" for major in range(driver_major("cuda"), _OLDEST_CUDA - 1, -1))
    yield _built_runtime_suffix(flavor, part)


def _built_runtime_suffix(flavor: Flavor, part: str) -> str:
    if part == "core" or runs_on_host(flavor.target):
        return ""
    if flavor.target.platform == "cuda":
        return f"-cuda{toolchain.nvcc_major()}"
    return f"-hip{driver_major('hip')}"


def _binary(entry: Path, part: str) -> Path:
    return entry / ("lib/libckpy.so" if part == "library" else f"{part}.so")


def _find(flavor: Flavor, part: str, instances: Sequence[str]) -> Path | None:
    name = _entry_name(flavor, part, instances)
    for usable in _usable_flavors(flavor):
        for suffix in _runtime_suffixes(flavor, part):
            entry = root() / usable.name / f"{name}{suffix}"
            if _is_intact(entry) and _binary(entry, part).is_file():
                return _binary(entry, part)
    return None


def _read_manifest(entry: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((entry / _MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_intact(entry: Path) -> bool:
    """Loading a truncated library would kill the process, so its bytes are checked first."""
    files = _read_manifest(entry).get("files")
    try:
        return isinstance(files, dict) and all(_sha256(entry / n) == s for n, s in files.items())
    except OSError:
        return False


def _build_missing(flavor: Flavor, parts: list[str], instances: Sequence[str]) -> dict[str, Path]:
    if is_set("CK_PY_NO_BUILD"):
        raise BuildError(
            f"the cache {cache_folder()} lacks {cmake.describe(parts)} for {flavor.target}, and "
            f"CK_PY_NO_BUILD forbids compiling. Fill it with: ck-py build --target {flavor.target}"
        )
    cmake.compilers(flavor, parts)  # Without them, fail before anything is written.
    folder = root() / flavor.name
    entries = {
        part: folder / (_entry_name(flavor, part, instances) + _built_runtime_suffix(flavor, part))
        for part in parts
    }
    try:
        with ExitStack() as locks:
            # Everyone locks in sorted order, so nobody waits in a circle.
            for entry in entries.values():
                locks.enter_context(locked(folder / f"{entry.name}.lock"))
            needed = {p: e for p, e in entries.items() if not _find(flavor, p, instances)}
            if needed:
                _build(flavor, needed, instances)
    except OSError as error:
        raise BuildError(
            f"cannot build in the cache {cache_folder()}: {error}. "
            "Set CK_PY_CACHE_DIR to a folder that you can write to"
        ) from error
    return {part: _binary(entry, part) for part, entry in entries.items()}


def _build(flavor: Flavor, entries: dict[str, Path], instances: Sequence[str]) -> None:
    parts = list(entries)
    for entry in entries.values():
        if entry.exists():
            logger.warning("%s is damaged, and is built again", entry)
        # The lock is ours, so these were left by builds that were killed.
        for abandoned in entry.parent.glob(f".building-{entry.name}-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
    first = entries[parts[0]]
    logger.info("building %s for %s", ", ".join(parts), flavor.target)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(
        prefix=f".building-{first.name}-", dir=first.parent, ignore_cleanup_errors=True
    ) as scratch:
        cmake.build(flavor, parts, instances, Path(scratch))
        if sources_have_changed(flavor.target, parts):
            raise BuildError("ck_py's sources have changed since this process began; restart it")
        compilers = {p: toolchain.version(p) for p in cmake.compilers(flavor, parts).values()}
        for part, entry in entries.items():
            built = Path(scratch, "built", part)
            files = (path for path in built.rglob("*") if path.is_file() and not path.is_symlink())
            manifest = {
                "format": _FORMAT,
                "target": str(flavor.target),
                "compilers": compilers,
                "instances": sorted(instances),
                "files": {str(path.relative_to(built)): _sha256(path) for path in files},
            }
            (built / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            if entry.exists():
                entry.rename(Path(scratch, f"damaged-{part}"))
            built.rename(entry)
    logger.info("built in %.1f s", time.monotonic() - started)


def install(library: Path, prefix: Path) -> None:
    """Copies a cached library, with its header and CMake package, under `prefix`."""
    entry = library.parent.parent
    for source in sorted(entry.rglob("*")):
        if source.is_dir() or source.name == _MANIFEST:
            continue
        destination = prefix / source.relative_to(entry)
        destination.parent.mkdir(parents=True, exist_ok=True)
        # A running program may have the old file mapped, so it is replaced and not overwritten.
        destination.unlink(missing_ok=True)
        shutil.copy(source, destination, follow_symlinks=False)
