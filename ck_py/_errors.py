"""The exceptions, and the statuses that they share with the C interface."""

import re
from enum import IntEnum


class Status(IntEnum):
    """`ckpy_status`."""

    SUCCESS = 0
    INVALID_ARGUMENT = 1
    UNKNOWN_INSTANCE = 2
    INSTANCE_REFUSED = 3
    WORKSPACE_TOO_SMALL = 4
    BUFFER_MISSING = 5
    BUFFER_MISMATCH = 6
    MODULE_MISSING = 7
    BUILD_FAILED = 8
    DEVICE_ERROR = 9
    OUT_OF_MEMORY = 10
    INTERNAL_ERROR = 11


class Error(Exception):
    """Any failure of ck_py. `status` is what the C interface would return."""

    status = Status.INTERNAL_ERROR

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        if status is not None:
            self.status = status


class ArgumentError(Error, ValueError):
    """A call was refused, and has written nothing."""

    status = Status.INVALID_ARGUMENT


class BuildError(Error):
    """Kernels could not be compiled or loaded."""

    status = Status.BUILD_FAILED


class DeviceError(Error):
    """A device is missing, out of memory, or reported a fault."""

    status = Status.DEVICE_ERROR


def error_for(code: int, message: str) -> Error:
    status = Status(code)
    if status <= Status.BUFFER_MISMATCH:
        return ArgumentError(message, status)
    if status <= Status.BUILD_FAILED:
        return BuildError(message, status)
    if status <= Status.OUT_OF_MEMORY:
        return DeviceError(message, status)
    return Error(message, status)


def reworded(error: ArgumentError, names: dict[str, str]) -> ArgumentError:
    """Puts the caller's names for tensors, such as `out`, in place of the C interface's."""
    message = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))
    return ArgumentError(message, error.status)
