"""The self-check of a card: a model's tensor-core and decode launches are compared once, and the verdicts cached."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

import kernels_cuda
from gpullm.backends.cuda.comparisons import Comparer, is_compared
from gpullm.backends.protocol import Call, WrongKernelError
from gpullm.errors import DeviceError
from gpullm.progress import Progress, track
from gpullm.storage import atomic_write, kernel_cache
from gpullm.version import __version__
from kernels_cuda.device import Device
from kernels_cuda.launches import Launch

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the files of verdicts


class Verdicts:
    """The cached share of wrong results for each launch, on one card, with one driver and one version of gpullm."""

    def __init__(self, device: Device) -> None:
        self._setting = f"{device.description} {device.identity}, {device.software}, gpullm {__version__}"
        digest = hashlib.sha256(f"{self._setting} {source_digest()}".encode()).hexdigest()[:24]
        self.path = kernel_cache("cuda") / f"verdicts_v{FORMAT_VERSION}_{digest}.json"

    def read(self) -> dict[str, float]:
        """Return what is known. A missing or damaged file only means that the launches are compared again."""
        try:
            return {key: float(share) for key, share in json.loads(self.path.read_bytes())["wrong_shares"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}

    def add(self, found: dict[str, float]) -> None:
        """Add results to the file. If that cannot be written, only warn."""
        contents = {"setting": self._setting, "wrong_shares": self.read() | found}
        try:
            with atomic_write(self.path) as partial:
                partial.write_text(json.dumps(contents, indent=1), "utf-8")
        except OSError as error:
            logger.warning("cannot write to %s (%s), so the next load checks again", self.path, error.strerror)


def check_kernels(
    name: str,
    device: Device,
    launch_of: Callable[[Call], Launch],
    programs: Sequence[tuple[Sequence[Call], Sequence[Launch | None]]],
    progress: Progress,
) -> None:
    """Raise `WrongKernelError` unless every launch of these bound programs that `is_compared` is right."""
    cases = {
        _describe(launch, call): call
        for calls, launches in programs
        for call, launch in zip(calls, launches, strict=True)
        if launch and is_compared(call.output.tensor)
    }
    # What prepares a matmul's operands may be in an earlier segment, if a host call comes between them.
    every_call = [call for calls, _ in programs for call in calls]
    verdicts, comparer = Verdicts(device), Comparer(device, launch_of)
    known, found = verdicts.read(), {}
    try:
        for case in track([case for case in cases if case not in known], "Checking kernels", progress):
            try:
                if (share := comparer.wrong_share(cases[case], every_call)) is not None:
                    found[case] = share
            except DeviceError as error:
                raise WrongKernelError(f"{name} failed its self-check, in {case}: {error}", name) from error
            except MemoryError:
                raise DeviceError(f"{name} has no memory left for checking its kernels") from None
    finally:
        if found:
            verdicts.add(found)
    known |= found
    for case in cases:
        if share := known.get(case):
            raise WrongKernelError(
                f"{name} ({device.description}) failed its self-check: {100 * share:.2g}% of the results are wrong in "
                f'{case}. Use device="cpu", or delete {verdicts.path} to check again',
                name,
            )


def _describe(launch: Launch, call: Call) -> str:
    """Return all that sets one launch apart from another, but for its addresses and the size of the KV cache."""
    kernel = launch.kernel
    settings = [value for field, value in kernel._asdict().items() if not re.search("name|recipe|scopes", field)]
    settings.append([operand.tensor.dtype for operand in call.inputs])  # from which the recipes and scopes follow
    arguments = [value.dtype if isinstance(value, torch.Tensor) else value for value in launch.arguments]
    node = call.output.tensor
    digest = hashlib.sha256(repr((settings, launch.grid, arguments)).encode())
    matrices = [operand.tensor for operand in call.inputs if operand.is_tiled]
    subject = ", ".join(f"{one.dtype}{list(one.shape)}" for one in matrices) or f"{call.inputs[1].tensor.dtype} inputs"
    return f"the kernel {kernel.name} ({digest.hexdigest()[:8]}) on {subject} for {node.shape[0]} tokens"


@cache
def source_digest() -> str:
    """Return a hash of the kernels, their tables and the code that launches them, which change within a version too."""
    folders = Path(kernels_cuda.__file__).parent, Path(__file__).parent, Path(__file__).parents[2] / "quant"
    suffixes = ".py", ".cu", ".cuh", ".toml"
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in suffixes)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
