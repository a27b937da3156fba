"""The server's models, which are loaded on demand, and unloaded when they are idle or another needs their room.

Loads run one at a time. A model is never unloaded under a request: it first drains, while new requests for it wait.
Everything here but `preload`, `reclaim` and `close` runs on the event loop.
"""

import asyncio
import ctypes
import gc
import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Annotated

from fastapi import Depends, Request

from gpullm.errors import CancelledError, DeviceError, Error
from gpullm.images import InputImage
from gpullm.llm import LLM
from gpullm.progress import Progress
from gpullm.server import limits
from gpullm.server.description import Description
from gpullm.server.errors import ApiError
from gpullm.server.images import Images, decode_images
from gpullm.server.limits import AdmissionLimit
from gpullm.server.metrics import Metrics
from gpullm.server.request import Defaults
from gpullm.server.service import Service
from gpullm.store import LocalModel, Mmproj, find_mmproj

logger = logging.getLogger(__name__)

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PERIOD = f"({_NUMBER})({'|'.join(_UNITS)})"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PROJECTOR_SECONDS = 60  # for which a list may not show that a projector's file has come or gone
_LONGEST_KEEP_ALIVE = 1e10  # seconds, beyond which no date could say when it ends

Loader = Callable[["ServedModel", Progress], AbstractContextManager[tuple[LLM, Defaults]]]
"""A function that loads a model for the length of a `with` block."""


class ServedModel:
    """A model that clients can name, whether it is loaded or not.

    Attributes:
        service: The loaded model, or None. Only a request that has it from `Models.use` may run anything on it.
        users: How many requests use it, or wait for it to load.
        keep_alive: The seconds for which it stays loaded after its last request.
        is_pinned: It cannot be loaded again, so it is never unloaded.
        evicted_for: The model whose load is the only reason that this one is `unloading`.
        has_projector: The last answer of `ModelPool.reads_images`.
    """

    def __init__(
        self, file: LocalModel, names: Sequence[str], keep_alive: float, context_length: int, *, is_pinned: bool = False
    ) -> None:
        self.file, self.names, self.name, self.is_pinned = file, names, names[0], is_pinned
        self.service: Service | None = None
        self.users, self.keep_alive, self.last_used = 0, keep_alive, time.time()
        self.loading: asyncio.Task[None] | None = None
        self.unloading: asyncio.Task[None] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.evicted_for: ServedModel | None = None
        self.has_projector, self.projector_checked_at = False, -math.inf
        self.resources, self._context_length = ExitStack(), context_length
        self._description: Description | None = None
        self._describing = asyncio.Lock()

    @property
    def expires_at(self) -> float:
        """When it will be unloaded if no other request comes, in seconds since the epoch. It may be infinite."""
        return math.inf if self.is_pinned else (time.time() if self.users else self.last_used) + self.keep_alive

    def check(self) -> None:
        """Raise if gpullm cannot run it. This reads no weights."""
        self._description = Description.of_file(self.file, self._context_length)

    async def describe(self) -> Description:
        """Return what it can do, without loading it."""
        async with self._describing:
            try:
                while not self._description:
                    await asyncio.to_thread(self.check)
            except (Error, OSError) as error:
                raise _load_error(self, error) from None
        return self._description

    def attach(self, service: Service) -> None:
        """Record that it is loaded."""
        self._description, self.service = Description.of_loaded(service.llm), service


class ModelPool:
    """The models on one port, with their shared admission limit and metrics."""

    def __init__(
        self,
        load: Loader,
        *,
        keep_alive: float = math.inf,
        queue: int = 256,
        discover: Callable[[], Iterable[LocalModel]] | None = None,
        context_length: int = 0,
        projector: Callable[[ServedModel], Mmproj | None] = lambda model: find_mmproj(model.file),
    ) -> None:
        """Make an empty pool.

        Args:
            load: Loads a model, in a thread. It calls `reclaim` while it lacks memory.
            keep_alive: The seconds for which an idle model stays loaded, unless a request says otherwise.
            queue: How many completions it takes beyond those that the loaded models can run at once.
            discover: Lists the models to serve, whenever a client lists them or names an unknown one.
            context_length: What `load` asks for, or 0 for each model's own. Clients want to know before a load.
            projector: Finds the vision projector that `load` gives a model, without downloading it.
        """
        self._load, self._keep_alive, self._discover = load, keep_alive, discover
        self._context_length, self.projector = context_length, projector
        self._models: list[ServedModel] = []
        self._loaded: list[ServedModel] = []  # which includes any that are no longer served, until they have drained
        self._turn, self._is_closed = asyncio.Lock(), False
        self._rested = asyncio.Event()  # set whenever a model is left without users
        # Always the same thread, since malloc keeps for each one much of what a load has freed.
        self._loader = ThreadPoolExecutor(1, "gpullm-loader")
        self._waiting_for: tuple[asyncio.AbstractEventLoop, ServedModel] | None = None  # the load in progress
        self.admission = AdmissionLimit(lambda: max(1, sum(x.llm.max_sequences for x in self.services)) + queue)
        self.large_bodies = AdmissionLimit(lambda: limits.MAX_LARGE_BODY_BYTES, "bytes of large requests")
        self.metrics = Metrics(lambda: {service.name: service.llm for service in self.services})

    @property
    def services(self) -> list[Service]:
        """The models that are loaded."""
        return [model.service for model in self._loaded if model.service]

    @property
    def only(self) -> ServedModel | None:
        """The model, if the server was given just one."""
        return self._models[0] if len(self._models) == 1 and not self._discover else None

    def add(self, file: LocalModel, names: Sequence[str] = (), *, is_pinned: bool = False) -> ServedModel:
        """Serve a model, by default under its file's name."""
        model = ServedModel(file, names or [file.name], self._keep_alive, self._context_length, is_pinned=is_pinned)
        if taken := next((name for name in model.names if self.named(name)), None):
            raise ValueError(f"two models would be served as {taken!r}; name one with --alias NAME=MODEL")
        self._models.append(model)
        return model

    def update(self, file: LocalModel) -> None:
        """Serve a model that was found or pulled. What was loaded from its earlier files drains."""
        old = next((model for model in self._models if model.file.name == file.name), None)
        if old and old.file.path == file.path and file.owner == "gpullm":  # whose paths say what the files hold
            old.file = file
        elif old and (old.file.path, old.file.modified) != (file.path, file.modified) and not old.is_pinned:
            self._models[self._models.index(old)] = ServedModel(file, old.names, self._keep_alive, self._context_length)
            self.unload(old, "its files have changed")
        elif not old and not self.named(file.name):
            self.add(file)

    def withdraw(self, model: ServedModel) -> Awaitable[None]:
        """Stop serving a model. The result can be awaited until it is unloaded."""
        with suppress(ValueError):
            self._models.remove(model)
        return self.unload(model, "it is no longer served")

    async def models(self) -> list[ServedModel]:
        """Return all that are served."""
        if self._discover:
            files = {file.name: file for file in await asyncio.to_thread(self._discover)}
            for model in [model for model in self._models if model.file.name not in files]:
                self.withdraw(model)
            for file in files.values():
                self.update(file)
        return list(self._models)

    def named(self, name: str) -> ServedModel | None:
        """Return the model of a name, if one is known to be served. Unlike `find`, this discovers none."""
        exact = (model for model in self._models if name in model.names)
        alike = (model for model in self._models if _folded(name) in map(_folded, model.names))
        return next(exact, None) or next(alike, None)

    async def find(self, name: str, ability: str = "generate") -> ServedModel:
        """Return the model of a name, or raise a 404. No name means the first with the ability.

        The name is only ever compared with those that are served, and so is never opened or downloaded.
        """
        if name and (model := self.named(name)) and (model.service or not self._discover):
            return model
        models = await self.models()
        if name and (model := self.named(name)):
            return model
        if not name and len(models) > 1 and not self._discover:
            for model in models:
                with suppress(ApiError):
                    if ability in (await model.describe()).abilities:
                        return model
        if not name and models and (len(models) == 1 or not self._discover):
            return models[0]
        served = f"use {', '.join(repr(model.name) for model in models)}" if models else "it has no models"
        if not name:
            raise ApiError(400, f"model is required; {served}", field="model")
        message = f"model {name!r} not found on this server; {served}, or add the name with --alias"
        raise ApiError(404, message, code="model_not_found", field="model")

    async def reads_images(self, model: ServedModel, *, may_be_stale: bool = False) -> bool:
        """Return whether a model has a vision projector, without loading or downloading either.

        Finding one reads the headers of files, which is too slow for each poll of a list.
        """
        if not may_be_stale or time.monotonic() > model.projector_checked_at + _PROJECTOR_SECONDS:
            llm = model.service.llm if model.service else None
            model.has_projector = await asyncio.to_thread(
                lambda: llm.reads_images if llm else bool(self.projector(model))
            )
            model.projector_checked_at = time.monotonic()
        return model.has_projector

    @contextmanager
    def lease(self, model: ServedModel, keep_alive: float | None = None) -> Iterator[None]:
        """Keep a model from being unloaded, for the length of a `with` block. It must not be `unloading`."""
        if keep_alive is not None:
            model.keep_alive = keep_alive
        if model.timer:
            model.timer.cancel()
        model.users += 1
        try:
            yield
        finally:
            model.users -= 1
            self._rest(model)

    async def loaded(self, model: ServedModel) -> Service:
        """Return a leased model's service, once it is loaded. All who wait for it share one load."""
        while not model.service:
            model.loading = model.loading or asyncio.create_task(self._load_in_turn(model))
            await asyncio.shield(model.loading)
        return model.service

    def unload(self, model: ServedModel, reason: str, newcomer: ServedModel | None = None) -> Awaitable[None]:
        """Unload a model as soon as its requests have ended. The result can be awaited until then.

        If that is only to make room for a `newcomer`, it is called off once nobody waits for that one.
        """
        model.evicted_for = None if model.unloading else newcomer
        model.unloading = model.unloading or asyncio.create_task(self._drain_and_close(model, reason))
        return asyncio.shield(model.unloading)

    def preload(self, model: ServedModel, progress: Progress) -> None:
        """Load a model in this thread. The server calls this itself for all but one that is loaded before it starts."""
        with ExitStack() as resources:
            llm, defaults = resources.enter_context(self._load(model, progress))
            model.attach(Service(llm, model.name, defaults, self.metrics, self.admission))
            model.resources = resources.pop_all()
        self._loaded.append(model)
        self.metrics.add_load(model.name)

    def start(self) -> None:
        """Start the idle timers of the models that were loaded before there was an event loop."""
        for model in self._loaded:
            self._rest(model)

    def reclaim(self) -> bool:
        """Unload one model for the load that runs in this thread, and return whether there was one."""
        if not self._waiting_for:
            return False
        loop, model = self._waiting_for
        return asyncio.run_coroutine_threadsafe(self._evict_for(model), loop).result()

    def close(self) -> None:
        """Unload every model, once the event loop has ended."""
        self._loader.shutdown()
        with ExitStack() as all_of_them:
            for model in self._loaded:
                all_of_them.push(model.resources)

    def _rest(self, model: ServedModel) -> None:
        """Start the idle timer of a model that nobody uses."""
        if model.users:
            return
        model.last_used = time.time()
        self._rested.set()
        if model.timer:
            model.timer.cancel()
        if not model.service and not model.loading:
            model.keep_alive = self._keep_alive
        elif model.service and math.isfinite(model.expires_at):
            if not model.keep_alive:  # at once, so that the client's next request finds it gone
                self.unload(model, "keep_alive is 0")
            elif not model.unloading:
                loop = asyncio.get_running_loop()
                model.timer = loop.call_later(model.keep_alive, self.unload, model, "it is idle")

    async def _load_in_turn(self, model: ServedModel) -> None:
        try:
            async with self._turn:
                if model.users:
                    logger.info("Loading %s", model.name)
                    await self._load_in_thread(model)
        except CancelledError as error:  # a request that has come since then starts the load again
            logger.info("Not loading %s, since %s", model.name, error)
        except (Error, OSError, ValueError, MemoryError) as error:
            logger.error("cannot load %s: %s", model.name, error)
            if model.users:
                raise _load_error(model, error) from None
        finally:
            model.loading = None
            self._rest(model)

    async def _load_in_thread(self, model: ServedModel) -> None:
        loop = asyncio.get_running_loop()
        self._waiting_for = loop, model
        work = loop.run_in_executor(self._loader, self.preload, model, lambda *_: not self._is_closed)
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:  # as the server exits. The thread may need the loop until it has given up.
            self._is_closed = True
            await asyncio.gather(work, return_exceptions=True)
            raise
        finally:
            self._waiting_for = None

    async def _evict_for(self, newcomer: ServedModel) -> bool:
        """Unload the model that will be missed least: idle before busy, and then the soonest to expire."""
        others = [model for model in self._loaded if model is not newcomer and not model.is_pinned]
        if not newcomer.users or self._is_closed:
            raise CancelledError("no request waits for it any more")
        if others:
            victim = min(others, key=lambda x: (not x.unloading, bool(x.users), x.expires_at, x.last_used))
            await self.unload(victim, f"{newcomer.name} needs its memory", newcomer)
        return bool(others)

    async def _drain_and_close(self, model: ServedModel, reason: str) -> None:
        try:
            while model.users or model.loading:
                if model.evicted_for and not model.evicted_for.users:
                    return
                self._rested.clear()
                await self._rested.wait()
            if model.timer:
                model.timer.cancel()
            if model.service and not model.is_pinned:
                logger.info("Unloading %s, since %s", model.name, reason)
                self.metrics.add_unload(model.service.llm)
                model.service, model.keep_alive = None, self._keep_alive
                try:
                    await asyncio.to_thread(_free, model.resources)
                finally:
                    self._loaded.remove(model)
        finally:
            model.unloading = model.evicted_for = None


class Models:
    """The pool as one HTTP request sees it. What the request uses stays loaded until its response has ended."""

    def __init__(self, pool: ModelPool, leases: ExitStack) -> None:
        self.pool, self._leases = pool, leases
        self._image: InputImage | None = None  # one of the request's

    async def find(self, name: str, ability: str = "generate") -> ServedModel:
        """Return the model that a name stands for, without loading it."""
        return await self.pool.find(name, ability)

    async def read_images(self, name: str, images: Images) -> None:
        """Decode a request's images for a model, or raise a 400.

        A route calls this first. A load could evict another model, and outlast the time in which to send a status.
        """
        if not images:
            return
        if not await self.pool.reads_images(model := await self.find(name)):
            reason = (await model.describe()).text_only_reason or "it has no vision projector; see --mmproj"
            place = next(iter(images))
            message = f"{place} is an image, and model {model.name!r} reads none: {reason}"
            raise ApiError(400, message, code="unsupported", field=place)
        await decode_images(images)
        self._image = next(iter(images.values())).decoded

    def count_bytes(self, size: int) -> None:
        """Count what the request holds beside its body as a large body would be counted, or raise a 429."""
        if size > limits.MAX_TEXT_BYTES:
            self._leases.enter_context(self.pool.large_bodies.admit(size))

    async def use(self, name: str, ability: str = "generate", *, keep_alive: float | None = None) -> Service:
        """Return the model that `ModelPool.find` gives, loaded. `keep_alive` holds until the model is unloaded."""
        while (model := await self.pool.find(name, ability)).unloading:
            await asyncio.wait([model.unloading])
        self._leases.enter_context(self.pool.lease(model, keep_alive))
        service = await self.pool.loaded(model)
        try:
            if self._image:
                await service.load_projector(self._image)
        except (Error, OSError, MemoryError) as error:
            logger.error("cannot load the vision projector of %s: %s", model.name, error)
            raise _load_error(model, error, "the vision projector of ") from None
        return service


async def _models(request: Request) -> Models:  # FastAPI would give a plain function a thread
    return Models(request.app.state.pool, request.state.leases)


ModelsDependency = Annotated[Models, Depends(_models)]


def keep_alive_seconds(duration: object) -> float:
    """Return the seconds in a number, or in a duration such as `5m` or `1h30m`. A negative one means for ever."""
    text = f"{duration:f}" if type(duration) in (int, float) else duration
    if not isinstance(text, str) or len(text) > 400 or not re.fullmatch(rf"[-+]?({_NUMBER}|({_PERIOD})+)", text):
        raise ValueError(f"keep_alive must be seconds, or a duration such as 5m or 1h30m, not {duration!r}")
    parts = [float(count) * _UNITS[unit] for count, unit in re.findall(_PERIOD, text)] or [abs(float(text))]
    return math.inf if (seconds := sum(parts)) > _LONGEST_KEEP_ALIVE or (seconds and text[0] == "-") else seconds


def _free(resources: ExitStack) -> None:
    """Close a model, and give its memory back to the system. An idle server would otherwise keep much of it."""
    resources.close()
    gc.collect()
    libc = ctypes.CDLL(None)
    # By itself glibc comes to keep up to 64 MiB for each thread, which `malloc_trim` does not reach.
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)
    libc.malloc_trim(0)


def _folded(name: str) -> str:
    """Return a name as Ollama compares them, without case or the default tag, and without the hub's host."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name.casefold()).removesuffix(":latest")


def _load_error(model: ServedModel, error: Exception, part: str = "") -> ApiError:
    """Return the HTTP error for a model, or a part of it, that does not load. A retry helps only with memory."""
    status = 503 if isinstance(error, DeviceError | MemoryError | OSError) else 400
    # Where its files lie is no client's business. A shard, an adapter or a draft may be anywhere.
    reason = str(error).replace(str(model.file.path), "its file")
    reason = re.sub(r"""(?<![^\s'"(])/(?:[^/:'"]+/)+""", "", reason)
    return ApiError(status, f"{part}model {model.name!r} cannot be loaded: {reason}", code="model_not_loaded")
