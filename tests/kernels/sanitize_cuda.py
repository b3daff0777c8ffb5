"""Runs every CUDA instance on small shapes, for compute-sanitizer to watch.

    ck-py build
    compute-sanitizer --tool racecheck --error-exitcode 1 python -m tests.kernels.sanitize_cuda

It calls the driver itself, so that the sanitizer has only our kernels to load and watch.
"""

import argparse
import weakref

import cffi
import numpy as np

from generator import catalog
from tests.support.backends import Gpu

from .test_instances import check_instance

_UNITS, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute
_ffi = cffi.FFI()
_ffi.cdef("""
    int cuInit(unsigned flags);
    int cuDeviceGetAttribute(int* value, int attribute, int device);
    int cuDevicePrimaryCtxRetain(void** context, int device);
    int cuCtxSetCurrent(void* context);
    int cuMemAlloc_v2(uint64_t* address, size_t bytes);
    int cuMemFree_v2(uint64_t address);
    int cuMemcpyHtoD_v2(uint64_t to, const void* from, size_t bytes);
    int cuMemcpyDtoH_v2(void* to, uint64_t from, size_t bytes);
""")


class _Allocation:
    def __init__(self, address, size):
        self.address, self.size = address, size


class DriverGpu(Gpu):
    def __init__(self):
        self.driver = _ffi.dlopen("libcuda.so.1")
        self._call("cuInit", 0)
        self._call("cuCtxSetCurrent", self._result("cuDevicePrimaryCtxRetain", "void*", 0))
        self.units, major, minor = (
            self._result("cuDeviceGetAttribute", "int", attribute, 0)
            for attribute in (_UNITS, _MAJOR, _MINOR)
        )
        self.target = f"cuda:sm_{major}{minor}"

    def _call(self, function, *arguments):
        status = getattr(self.driver, function)(*arguments)
        assert status == 0, f"{function} gave CUDA error {status}"

    def _result(self, function, kind, *arguments):
        result = _ffi.new(f"{kind}*")
        self._call(function, result, *arguments)
        return result[0]

    def upload(self, memory):
        address = self._result("cuMemAlloc_v2", "uint64_t", memory.size)
        allocation = _Allocation(address, memory.size)
        weakref.finalize(allocation, self._call, "cuMemFree_v2", address)
        self._call("cuMemcpyHtoD_v2", address, _ffi.from_buffer(memory), memory.size)
        return allocation, address

    def download(self, allocation):
        memory = np.empty(allocation.size, np.uint8)
        self._call("cuMemcpyDtoH_v2", _ffi.from_buffer(memory), allocation.address, memory.size)
        return memory


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shard", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))
    index, count = parser.parse_args().shard
    backend = DriverGpu()
    instances = list(catalog(backend.target))[index::count]
    for instance in instances:
        print(instance.name, flush=True)
        check_instance(backend, instance, small=True)
    print(f"{len(instances)} instances passed")


if __name__ == "__main__":
    main()
