"""The errors of the stand-in card, with the numbers that the driver and cudart share."""

from enum import IntEnum


class Status(IntEnum):
    """The values of `CUresult` that the stand-in uses."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900


class CudaError(Exception):
    """A call that a real driver would refuse, or a fault in a kernel. Each library raises it as its own kind."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
