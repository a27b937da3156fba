"""Autotuning on the user's own card: when a model is tuned, and which settings its loads get.

The modules that import CUDA's packages are imported only once there is a card.
"""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from gpullm.backends import Backend, WrongKernelError, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.config import EngineConfig
from gpullm.engine.footprint import Footprint
from gpullm.engine.tuner.workloads import Blocks
from gpullm.errors import DeviceError, UnsupportedError
from gpullm.graph import ordered
from gpullm.models import Model
from gpullm.progress import Progress

if TYPE_CHECKING:
    from gpullm.backends.cuda import CudaBackend
    from gpullm.backends.cuda.candidates import Tuned
    from gpullm.backends.cuda.tuned_file import TunedFile
    from gpullm.engine.tuner.search import Search

logger = logging.getLogger(__name__)

_USUAL_SECONDS = 20
_PATIENCE_SECONDS = 120  # for another process's first load, which may also have every kernel to compile
_WAITING = "Waiting for another process's tuning"


class WrongTuningError(WrongKernelError):
    """The error for a load that failed with tuned settings. They have been discarded, so another load may work."""


class Findings(NamedTuple):
    """What a long search has found."""

    speedups: dict[str, float]  # over the tables' settings, by workload
    settings: list[tuple[str, str, str]]  # the kernel, the facts, and the changes
    is_complete: bool  # whether every candidate was tried
    path: Path


def seconds_at_load() -> float:
    """Return how long a first load may tune. At 0, loads use only the tables."""
    # The stand-in driver's times say nothing about a card.
    setting = os.environ.get("GPULLM_TUNE_SECONDS") or str(0 if "GPULLM_STANDIN" in os.environ else _USUAL_SECONDS)
    try:
        if 0 <= float(setting) < math.inf:
            return 0 if simulated_gpus() else float(setting)
    except ValueError:
        pass
    raise ValueError(f"GPULLM_TUNE_SECONDS must be a number of seconds, or 0 for no tuning, not {setting!r}")


class Tuner:
    """The tuned settings of one model on each of its cards."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model, self._config = model, config
        self._settings: dict[CudaBackend, Tuned] = {}
        self._files: dict[CudaBackend, TunedFile] = {}

    def prepare(self, backend: Backend, footprint: Footprint, progress: Progress) -> None:
        """Give a card its cached settings, which are timed first if there are none. Other devices have no settings."""
        if not is_gpu(backend):
            return
        card, tuned = cast("CudaBackend", backend), None
        is_wanted = self._is_tunable and self._config.max_gpu_layers and not self._config.deterministic
        if is_wanted and (seconds := seconds_at_load()):
            file = self._files[card] = self._file(card, footprint)
            # What cannot be kept would be timed again by each load, and give other results each time.
            if (tuned := file.read()) is None and file.is_kept:
                tuned = self._tune_at_load(card, footprint, seconds, progress)
        self._settings[card] = tuned or {}
        self.apply()

    def apply(self) -> None:
        """Give each card this model's settings, since a draft model shares the cards."""
        for card, tuned in self._settings.items():
            card.use(tuned)

    def discard(self, error: WrongKernelError) -> None:
        """If the card that failed had tuned settings, replace them with the tables', and raise a `WrongTuningError`.

        The tuner times only some blocks, so the rest of a model first meets its settings in the self-check of a load.
        """
        for card, tuned in self._settings.items():
            if card.name == error.device and tuned and _save(self._files[card], {}):
                message = f"{card.name}'s tuned settings have been discarded, since a load failed with them: {error}"
                raise WrongTuningError(message, card.name) from error

    def search_longer(
        self, backend: Backend, footprint: Footprint, seconds: float, progress: Progress, *, resumes: bool
    ) -> Findings:
        """Tune for so long, from the cached settings or from the tables', and save each gain at once."""
        from gpullm.backends.cuda import candidates

        if not self._is_tunable:
            raise UnsupportedError("a model of one layer, or an encoder-decoder, is not tuned")
        card = cast("CudaBackend", backend)
        if not (file := self._file(card, footprint)).is_kept:
            raise DeviceError("the results of tuning could not be kept; set GPULLM_CACHE to a writable folder")
        with (
            file.turn(math.inf, partial(progress, _WAITING, 0, 1)),
            self._searching(card, footprint, (resumes and file.read()) or {}, progress) as search,
        ):
            if not search.prepare():
                raise DeviceError(f"{card.name} cannot run one block of this model in half of its free memory")
            is_complete = search.run(seconds, file.write)
            file.write(search.tuned)
            settings = sorted(candidates.describe(card.target.chip, search.tuned))
            return Findings(search.speedups(), settings, is_complete, file.path)

    @property
    def _is_tunable(self) -> bool:
        return self._model.layers > 1 and self._model.start_token is None

    def _tune_at_load(
        self, card: "CudaBackend", footprint: Footprint, seconds: float, progress: Progress
    ) -> "Tuned | None":
        """Tune and save the result. An interrupted search saves nothing, so the next load starts it again."""
        file = self._files[card]
        with file.turn(_PATIENCE_SECONDS + seconds, partial(progress, _WAITING, 0, 1)) as has_turn:
            if (tuned := file.read()) is not None:
                return tuned
            if not has_turn:
                logger.warning("%s is not tuned for this load, since another process is still tuning", card.name)
                return None
            with self._searching(card, footprint, {}, progress) as search:
                if not search.prepare():
                    logger.info("%s is not tuned for this load, since it has no room for that", card.name)
                    return None
                try:
                    search.run(seconds)
                except WrongKernelError:
                    _save(file, search.tuned)  # so that the next load does not run that candidate again
                    raise
            return search.tuned if _save(file, search.tuned) else None

    @contextmanager
    def _searching(
        self, card: "CudaBackend", footprint: Footprint, tuned: "Tuned", progress: Progress
    ) -> Iterator["Search"]:
        """Yield a search, and give back all its memory afterwards."""
        from gpullm.backends.cuda.loading import Compilers
        from gpullm.engine.tuner.search import Search

        with (
            closing(Blocks(self._model, self._config.cache_types, card, footprint.specs)) as blocks,
            closing(Compilers()) as compilers,
            closing(Search(card, blocks, compilers, tuned, progress)) as search,
        ):
            yield search
            if search.was_disturbed:
                logger.warning("%s seemed busy while it was tuned; run `gpullm tune` when it is idle", card.name)

    def _file(self, card: "CudaBackend", footprint: Footprint) -> "TunedFile":
        """Return the file that all models with these matrices share, such as the fine-tunes of one base."""
        from gpullm.backends.cuda.tuned_file import TunedFile

        outputs = [output for task in footprint.tasks.values() for output in task]  # without any draft head's
        weights = (node for node in ordered(outputs) if node.op == "constant" and node.layer is not None)
        matrices = Counter((node.dtype, node.shape) for node in weights if len(node.shape) > 1)
        model = f"{self._model.architecture} of {self._model.layers} layers, with a {self._config.cache_types} KV cache"
        return TunedFile(card.device, model, repr(sorted(matrices.items())))


def _save(file: "TunedFile", tuned: "Tuned") -> bool:
    """Write the file, or warn that it cannot be written. Return whether it was."""
    try:
        file.write(tuned)
    except OSError as error:
        logger.warning("cannot write to %s (%s), so no tuning is kept", file.path, error.strerror)
        return False
    return True
