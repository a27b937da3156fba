"""The encoding of running requests' images, a little between each two steps of the other requests.

A request is admitted as usual, and finds its prefix in the cache. Only images after that prefix are encoded, and only
as its next step is about to need them. Until then it stays out of steps.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpullm.engine.request import Request
from gpullm.engine.vision_runner import VisionRunner
from gpullm.images import InputImage
from gpullm.kv_cache.images import ImageSpan

if TYPE_CHECKING:
    from PIL.Image import Image

_CACHE_BYTES = 256 << 20
_IMAGES_AT_ONCE = 8  # that are decoded and resized ahead of the encoder
_RESIZING_THREADS = 4  # of its own, since a large image would hold up other requests' grammars for seconds


class _Job(NamedTuple):
    key: bytes
    slices: Generator[None, None, np.ndarray]


class ImageEncoder:
    """Gives requests the embeddings that they wait for. Not thread-safe.

    Callers take turns tile by tile, and one call's requests are served in order.
    An LRU cache of embeddings serves an image that comes again after other text, or after a preemption.
    """

    def __init__(self, runner: VisionRunner, fail: Callable[[Iterable[Request], Exception], None]) -> None:
        self._runner, self._fail, self._worker = runner, fail, ThreadPoolExecutor(_RESIZING_THREADS, "gpullm-resize")
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._cached_bytes = 0
        self._tiles: dict[InputImage, Future[list[Image]]] = {}
        self._turns: dict[object, float] = {}  # when each caller last had one
        self._job: _Job | None = None
        self._has_work = False

    def advance(self, running: Iterable[Request], seconds: float) -> None:
        """Encode for about so long, or until no request waits."""
        requests, deadline = [one for one in running if one.images and not one.is_fetching], time.monotonic() + seconds
        self._turns = {one.caller: self._turns.get(one.caller, 0.0) for one in requests}
        while True:
            waiting = {one: span for one in requests if (span := self._uncached_span(one)) is not None}
            self._resize_ahead(_by_turns(waiting) + requests)
            if self._job and all(span.key != self._job.key for span in waiting.values()):
                self._job = None
            self._has_work = self._run_slice(waiting)
            if not self._has_work or time.monotonic() > deadline:
                return

    def awaited(self) -> "list[Future[list[Image]]] | None":
        """Return the other threads' work that `advance` waits for, or None if it can go on at once."""
        return None if self._has_work else [tiles for tiles in self._tiles.values() if not tiles.done()]

    def close(self) -> None:
        self._job = None
        self._cache.clear()
        self._tiles.clear()
        self._worker.shutdown(cancel_futures=True)
        self._runner.close()

    def _uncached_span(self, request: Request) -> ImageSpan | None:
        """Give a request what the cache has for it, and return the first span that it still waits for."""
        while (span := request.awaited_span) is not None and not request.is_private and span.key in self._cache:
            self._cache.move_to_end(span.key)
            request.images.embeddings[span] = self._cache[span.key]
        return span

    def _resize_ahead(self, requests: list[Request]) -> None:
        """Have other threads decode and resize the first requests' next images, and drop the tiles of all others."""
        spans = ((one, one.images.missing(one.num_computed_tokens)) for one in requests if one.is_started)
        uncached = (x.image for one, x in spans if x is not None and (one.is_private or x.key not in self._cache))
        tiles, earlier = self._runner.projector.tiles, self._tiles
        self._tiles = {
            image: earlier.get(image) or self._worker.submit(lambda image: tiles(image.pixels()), image)
            for image in list(dict.fromkeys(uncached))[:_IMAGES_AT_ONCE]
        }
        for image in earlier.keys() - self._tiles.keys():
            earlier[image].cancel()

    def _run_slice(self, waiting: dict[Request, ImageSpan]) -> bool:
        """Run a slice of the tile under way, or of the one whose turn it is. Return whether there was one."""
        if not self._job:
            ready = [
                one for one, span in waiting.items() if span.image in self._tiles and self._tiles[span.image].done()
            ]
            if not ready:
                return False
            request = min(ready, key=lambda one: self._turns[one.caller])
            self._turns[request.caller], span = time.monotonic(), waiting[request]
            self._job = _Job(span.key, self._encoding(self._tiles[span.image], span.tile))
        served = {request: span for request, span in waiting.items() if span.key == self._job.key}
        started = time.perf_counter()
        try:
            next(self._job.slices)
        except StopIteration as end:
            for request, span in served.items():
                request.images.embeddings[span] = end.value
            if not all(request.is_private for request in served):
                self._keep(self._job.key, end.value)
            self._job = None
        except Exception as error:
            self._job = None
            self._fail(served, error)
        for request in served:
            request.add_image_seconds(time.perf_counter() - started)
        return True

    def _encoding(self, tiles: "Future[list[Image]]", index: int) -> Generator[None, None, np.ndarray]:
        return (yield from self._runner.encode(tiles.result()[index]))

    def _keep(self, key: bytes, embeddings: np.ndarray) -> None:
        self._cached_bytes += embeddings.nbytes * (key not in self._cache)
        self._cache[key] = embeddings
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes


def _by_turns(requests: Iterable[Request]) -> list[Request]:
    """Return each caller's first request, then each one's second, and so on."""
    counts, places = Counter[object](), {}
    for request in requests:
        counts[request.caller] += 1
        places[request] = counts[request.caller]
    return sorted(places, key=places.__getitem__)
