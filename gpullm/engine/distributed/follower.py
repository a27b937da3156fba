"""The runner of a rank other than 0. It has no sequences and makes no decisions."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpullm.backends import Devices
from gpullm.engine.blueprints import outputs_of
from gpullm.engine.distributed.member import Member, inputs_of, rebuild_blueprint
from gpullm.engine.wishes import Wishes
from gpullm.errors import CancelledError, ModelError
from gpullm.files import GgufFile
from gpullm.graph import Tensor
from gpullm.models import Adaptation, Model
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


class Follower(Member):
    def __init__(
        self, group: "Group", model: Model, devices: Devices, wishes: Wishes, progress: Progress, *, mlock: bool
    ) -> None:
        # Each by the number that rank 0 gave it.
        self._followed: dict[int, _Followed] = {}
        self._adaptations: dict[int, Adaptation] = {}
        self._files: dict[int, GgufFile] = {}
        self._load = ExitStack()  # open while rank 0 is loading a model or an adapter
        super().__init__(group, model, devices, wishes, progress, mlock=mlock)

    def serve(self) -> None:
        """Until the group has a verdict, which is where any error goes."""
        with suppress(Exception), self.group.together():
            self._obey()

    def interrupt(self) -> None:
        self.group.leave()

    def close(self) -> None:
        self._abandon_load()
        self._followed.clear()
        for number in list(self._files):
            self._dismiss(number)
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
                    case ["patch", in_annex, start, slots]:
                        self._patch(
                            self.cache.annex if in_annex else self.cache.tokens, start, np.array(slots, np.int32)
                        )
                    case ["plan", *arguments]:
                        self._answer(self._plan_program, arguments)
                    case ["drop", number]:
                        self._followed.pop(number, None)
                    case ["admit", *arguments]:
                        self._answer(self._admit, arguments)
                    case ["dismiss", number]:
                        self._dismiss(number)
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
        """Whether the arena grew."""
        outputs = outputs_of(rebuild_blueprint(description, self._adaptations), self.model, self.cache)
        share, arena_bytes = self._split.share(outputs), self._placement.residents.arena_bytes
        program = Program(share.results, self._placement, self._report, share.exchanges)
        self._followed[number] = _Followed(program, inputs_of(outputs), [0] * len(share.results))
        return self._placement.residents.arena_bytes > arena_bytes

    def _admit(self, number: int, path: str, scale: float, fingerprint: str) -> None:
        self._files[number] = GgufFile(Path(path))
        self._adaptations[number] = Adaptation(self._files[number], scale, self.model.architecture)
        if self._adaptations[number].fingerprint != fingerprint:
            raise ModelError("the file differs from rank 0's")

    def _dismiss(self, number: int) -> None:
        self._adaptations.pop(number, None)
        if file := self._files.pop(number, None):
            file.close()
