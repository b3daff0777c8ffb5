"""Reads the AMD GPU kernels out of a binary."""

import re
import struct
from dataclasses import dataclass

from tests.support.builds import llvm_tool, run

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_LOAD = re.compile(r"\b(?:global|flat)_load_(?:lds_)?(dword(?:x\d)?|b\d+)\b")
_LOAD_BYTES = {"dword": 4, "dwordx2": 8, "dwordx4": 16, "b32": 4, "b64": 8, "b128": 16}


@dataclass(frozen=True)
class GpuKernel:
    symbol: str
    metadata: dict
    load_bytes: list  # of each instruction that loads from global memory

    def belongs_to(self, instance):
        """Whether it is in the namespace ckpy::KERNEL::(anonymous)::TILE."""
        names = instance.kernel.name, "_GLOBAL__N_1", instance.tile.name
        return "".join(f"{len(name)}{name}" for name in names) in self.symbol


def _code_objects(binary, architecture):
    """A linked binary has a bundle for each source file, and LLVM's tool reads only the first."""
    content = binary.read_bytes()
    for bundle in re.finditer(_BUNDLE, content):
        (entries,), place = struct.unpack_from("<Q", content, bundle.end()), bundle.end() + 8
        for _ in range(entries):
            offset, size, length = struct.unpack_from("<3Q", content, place)
            place += 24 + length
            if content[place - length : place].endswith(architecture.encode()):
                yield content[bundle.start() + offset :][:size]


def gpu_kernels(binary, architecture, scratch):
    kernels = []
    for code in _code_objects(binary, architecture):
        (path := scratch / "code.hsaco").write_bytes(code)
        listing = run(llvm_tool("llvm-objdump"), "-d", f"--mcpu={architecture}", path)
        _, *pieces = re.split(r"^[0-9a-f]+ <(_Z\S+)>:$", listing, flags=re.MULTILINE)
        bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
        notes = run(llvm_tool("llvm-readelf"), "--notes", path)
        for entry in re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]:
            fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", f"    {entry}", re.MULTILINE))
            numbers = {name: int(value) for name, value in fields.items() if value.isdigit()}
            loads = [_LOAD_BYTES.get(load, 0) for load in _LOAD.findall(bodies[fields["name"]])]
            kernels.append(GpuKernel(fields["name"], numbers, loads))
    return kernels
