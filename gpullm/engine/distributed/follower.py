"""The model runner of a rank other than 0. It has no sequences and makes no decisions."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gpullm.backends import Devices
from gpullm.config import EngineConfig
from gpullm.engine.distributed.member import Member, inputs_of, rebuild_key
from gpullm.engine.graphs import GraphKey, outputs_of
from gpullm.errors import CancelledError, ModelError
from gpullm.files import ArrayFile, GgufFile
from gpullm.graph import Tensor
from gpullm.kv_cache import CacheSpec
from gpullm.models import AdapterStack, AdapterWeights, Model
from gpullm.progress import Progress
from gpullm.ranks.reasons import describe_error
from gpullm.runtime import Program

if TYPE_CHECKING:
    from gpullm.ranks.group import Group

logger = logging.getLogger(__name__)


class _Followed(NamedTuple):
    program: Program
    inputs: list[Tensor]
    fetched: list[int]  # nothing of any output
    key: GraphKey  # which keeps its stacks of adapters alive


class Follower(Member):
    """Plans and runs its share of whatever rank 0 tells it to."""

    def __init__(
        self, group: "Group", model: Model, devices: Devices, config: EngineConfig, progress: Progress
    ) -> None:
        # Each by the number that rank 0 gave it.
        self._followed: dict[int, _Followed] = {}
        self._adapters: dict[int, AdapterWeights] = {}
        self._stacks_by_members: WeakValueDictionary[tuple[int, ...], AdapterStack] = WeakValueDictionary()
        self._files: dict[int, GgufFile] = {}
        self._load = ExitStack()  # open while rank 0 is loading a model or an adapter
        super().__init__(group, model, devices, config, progress)

    def serve(self) -> None:
        """Work for rank 0 until the group has a verdict, which is where any error goes."""
        with suppress(Exception), self.group.together():
            self._obey()

    def interrupt(self) -> None:
        self.group.leave()

    def close(self) -> None:
        self._abandon_load()
        self._followed.clear()
        for number in list(self._files):
            self._remove_adapter(number)
        super().close()

    def _warm_up(self) -> None:
        self._obey()

    def _obey(self) -> None:
        while True:
            orders, arrays = self.messages.listen()
            for order in orders:
                match order:
                    case ["run", number]:
                        self._run(self._followed[number], arrays)
                    case ["patch", spec, start, slots]:
                        self._patch_table(CacheSpec(*spec), start, np.array(slots, np.int32))
                    case ["plan", *arguments]:
                        self._answer(self._plan_program, arguments)
                    case ["drop", number]:
                        self._followed.pop(number, None)
                    case ["add adapter", *arguments]:
                        self._answer(self._add_adapter, arguments)
                    case ["add arrays", *arguments]:
                        self._answer(self._add_arrays, [*arguments, arrays])
                    case ["remove adapter", number]:
                        self._remove_adapter(number)
                    case ["begin loading"]:
                        self._load.enter_context(self._loading())
                    case ["end loading"]:
                        self._answer(self._load.close, ())
                    case ["abandon loading"]:
                        self._abandon_load()
                    case ["ready"]:
                        return self._answer(lambda: None, ())
                    case _:
                        raise AssertionError(f"an unknown order: {order}")

    def _abandon_load(self) -> None:
        with suppress(CancelledError), self._load:
            raise CancelledError

    def _run(self, followed: _Followed, arrays: Sequence[np.ndarray]) -> None:
        pairs = zip(followed.inputs, arrays, strict=True)
        followed.program.run(
            {x: data.view(np.int32) if x.dtype == "I32" else data for x, data in pairs}, followed.fetched
        )

    def _answer(self, action: Callable[..., Any], arguments: Sequence[Any]) -> None:
        try:
            answer = [None, action(*arguments)]
        except Exception as error:
            logger.debug("rank 0 is told of this", exc_info=True)
            answer = [describe_error(error, self.group.rank), None]
        self.messages.tell(answer)

    def _plan_program(self, number: int, description: Sequence[Any]) -> bool:
        """Plan a Program, and return whether the arena grew."""
        outputs = outputs_of(key := rebuild_key(description, self._stack_of), self.model, self.cache, self._tables)
        share, arena_bytes = self._split.share(outputs), self._placement.persistent_buffers.arena_bytes
        program = Program(share.results, self._placement, self.report, share.exchanges)
        self._followed[number] = _Followed(program, inputs_of(outputs), [0] * len(share.results), key)
        return self._placement.persistent_buffers.arena_bytes > arena_bytes

    def _stack_of(self, numbers: tuple[int, ...]) -> AdapterStack:
        return self._stacks_by_members.setdefault(numbers, AdapterStack([self._adapters[one] for one in numbers]))

    def _add_adapter(self, number: int, path: str, fingerprint: str) -> None:
        self._files[number] = GgufFile(Path(path))
        self._adapters[number] = AdapterWeights(self._files[number], self.model.architecture)
        if self._adapters[number].fingerprint != fingerprint:
            raise ModelError("the file differs from rank 0's")

    def _add_arrays(
        self, number: int, keys: dict[str, str], shapes: dict[str, list[int]], parts: Sequence[np.ndarray]
    ) -> None:
        arrays = {name: x.view(np.float32).reshape(shapes[name]) for name, x in zip(shapes, parts, strict=True)}
        self._files[number] = ArrayFile(keys, arrays)
        self._adapters[number] = AdapterWeights(self._files[number], self.model.architecture)

    def _remove_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)
        if file := self._files.pop(number, None):
            file.close()
