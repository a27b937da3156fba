"""KV offloading: the prefixes of completions outlive the pool, in host memory and on disk.

    pool --- about to be evicted ---> host memory ---+
      |                                              +--- a request that is admitted ---> pool
      +----- computed --------------> disk ----------+

Nothing here may fail a request. Trouble is logged, and what could not be restored is computed.
"""

import hashlib
import json
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpullm.backends import Devices
from gpullm.backends.numerics import numerics, source_digest
from gpullm.config import EngineConfig
from gpullm.engine.model_runner import ModelRunner
from gpullm.engine.request import Request
from gpullm.engine.restoring import LostBlockError, Restore, is_in_pool
from gpullm.engine.saving import Saver, Trail
from gpullm.engine.tiers import PATIENCE_SECONDS, HostTier, Tiers
from gpullm.kv_cache import PENDING, disk_tier
from gpullm.kv_cache.blocks import BlockChain, Rows
from gpullm.kv_cache.disk_tier import DiskTier
from gpullm.kv_cache.manager import TOKENS_WORTH_A_WAIT
from gpullm.storage import user_path

_USUAL_DISK_MIB = 16384
_CHECKPOINT_TOKENS = 2048  # between two checkpoints on disk, so that a killed process loses no more of a long prompt
_MAX_ATTEMPTS = 3  # of restoring one request, each time to a shorter length


def open_prompt_cache(config: EngineConfig) -> DiskTier | None:
    """Return the disk tier that a config asks for, or raise an `OSError` if its folder cannot be used."""
    if config.prompt_cache is None:
        return None
    return DiskTier(user_path(config.prompt_cache), (config.prompt_cache_size or _USUAL_DISK_MIB) << 20)


class Offloader:
    """Follows requests through the scheduler, saves their prefixes, and restores them. Not thread-safe."""

    def __init__(self, runner: ModelRunner, devices: Devices, config: EngineConfig, disk: DiskTier | None) -> None:
        mib = 0 if config.split_mode else config.cache_ram
        limit = None if mib is None else sys.maxsize if mib < 0 else mib << 20
        budget = partial(devices.budget.free_bytes, devices.cpu) if devices.budget else lambda: sys.maxsize
        self.tiers = Tiers(HostTier(limit, budget), disk)
        self._is_enabled = self.tiers.host.is_enabled or disk is not None
        self._kv, self._is_recurrent, self._tables = runner.kv, runner.cache.is_recurrent, cache(runner.cache_rows)
        self.identity = cache(partial(_identity, runner, config))
        self._identity = self.identity() if disk else ""
        self._saver = Saver(self._kv, self.tiers, self._tables)
        self._trails: dict[Request, Trail] = {}
        self._restores: dict[Request, tuple[Restore, int]] = {}  # each with the number of its attempt
        self._look_ups: dict[Future[None], tuple[list[Request], float]] = {}  # each with its deadline
        self._stored_lengths: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    @property
    def is_idle(self) -> bool:
        """Whether no block waits for the disk, and no request does."""
        return not (self._saver.unwritten or self.tiers.oldest_write or self._look_ups)

    def awaited(self) -> list[Future[Any]]:
        """Return the other threads' work that `transfer` waits for, or none if it can go on at once."""
        reads = [self._restores[self._next_restore()][0].awaited] if self._restores else []
        if None in reads or (self._saver.unwritten and self.tiers.can_write):
            return []
        return list(filter(None, [*reads, *self._look_ups, self.tiers.oldest_write]))

    def look_up(self, requests: Sequence[Request]) -> None:
        """Hold back one call's requests until it is known what the disk has of them."""
        if not (self.tiers.disk and (wanted := [request for request in requests if request.is_offloaded])):
            return
        with self.tiers.guarded("look for a prefix"):
            work = self.tiers.look_up([(self._chain(one, one.key.is_long), one.reusable()) for one in wanted])
            self._look_ups[work] = list(requests), time.monotonic() + PATIENCE_SECONDS
            for request in requests:
                request.is_fetching = True

    def stored_length(self, request: Request) -> int:
        """Return an estimate of how many of a waiting request's tokens need no prefill."""
        if not request.is_offloaded or self.tiers.is_empty:
            return 0
        if request not in self._stored_lengths:
            self._stored_lengths[request] = self._longest(request, self._chain(request, request.key.is_long), 1)
        return self._stored_lengths[request]

    def admit(self, request: Request, attempt: int = 1) -> None:
        """Pause a request that has just started, if the tiers have more of its prefix than it found in the pool."""
        if not (self._is_enabled and request.is_offloaded):
            return
        trail = self._trails[request] = self._trail(request)
        if attempt > _MAX_ATTEMPTS or self.tiers.is_empty:
            return
        if length := self._longest(request, trail.chain, len(request.sequence) + TOKENS_WORTH_A_WAIT):
            self._restores[request] = Restore(request, trail.chain, length, self.tiers, self._tables), attempt
            request.is_fetching = True

    def keep(self, request: Request, length: int, *, is_end: bool = False) -> None:
        """Note that a request's first tokens have been computed."""
        sequence, trail = request.sequence, self._trails.get(request)
        if not trail or sequence.prefix is None or request.is_fetching or length < TOKENS_WORTH_A_WAIT:
            return
        if trail.is_long != sequence.is_long:
            trail = self._trails[request] = self._trail(request)
        # A request that fails in the middle of a step ends in drafts, and blocks are named by its own tokens.
        new = slice(trail.length, length)
        if sequence.tokens[new] != request.tokens[new] and sequence.tokens[length - 1] != PENDING:
            return
        # The same prompt again is worth a few more rows, but not another recurrent state.
        wanted = sequence.reuse_checkpoints | (set() if self._is_recurrent else {request.reusable_stop})
        checkpoints = {one for one in wanted if max(trail.length, TOKENS_WORTH_A_WAIT - 1) < one <= length}
        is_due = trail.length and length // _CHECKPOINT_TOKENS > trail.length // _CHECKPOINT_TOKENS
        if is_end or (is_due and self.tiers.disk and self._kv.groups):
            checkpoints.add(length)
        with self.tiers.guarded("copy a prefix out of the KV cache"):
            self._saver.note(trail, sequence.slots, max(length, trail.length), sorted(checkpoints))

    def release(self, request: Request, length: int) -> None:
        """Keep the end of a request that is about to stop running, or end its restore."""
        if (trail := self._trails.get(request)) and request.sequence.uploaded:  # it has been in a step
            self.keep(request, length, is_end=True)
        if trail:
            del self._trails[request]
            self._stored_lengths.pop(request, None)
        if self._restores.pop(request, None):
            request.is_fetching = False

    def transfer(self, seconds: float) -> None:
        """Copy blocks into the pool and out to the disk for about so long. No scheduled step may be unlaunched."""
        now = time.monotonic()
        for work, (requests, deadline) in list(self._look_ups.items()):
            if not work.done() and now > deadline:
                self.tiers.report("look for a prefix", f"the disk gave no answer in {PATIENCE_SECONDS} s")
            if work.done() or now > deadline:
                del self._look_ups[work]
                for request in requests:
                    request.is_fetching = False
        while self._restore_some() and time.monotonic() < now + seconds:
            pass
        while self._write_some() and time.monotonic() < now + seconds:
            pass

    def close(self) -> None:
        """Wait until the disk has all that was computed, and free the rest."""
        while self._write_some() or (write := self.tiers.oldest_write):
            if not (self._saver.unwritten and self.tiers.can_write) and (write := self.tiers.oldest_write):
                write.result()
        self.tiers.close()
        self._saver.close()
        self._look_ups.clear()
        self._tables.cache_clear()

    def _write_some(self) -> bool:
        """Return whether the disk could be given more."""
        if not (self._saver.unwritten and self.tiers.can_write):
            return False
        with self.tiers.guarded("copy a prefix out of the KV cache"):
            self._saver.write_some()
        return True

    def _next_restore(self) -> Request:
        """Return the one that is nearest to its end. Others with the same prefix then find that in the pool."""
        return min(self._restores, key=lambda request: self._restores[request][0].blocks_left)

    def _restore_some(self) -> bool:
        """Advance a restore. Return whether there is more to do at once."""
        if not self._restores:
            return False
        restore, attempt = self._restores[request := self._next_restore()]
        next_attempt = _MAX_ATTEMPTS + 1
        with self.tiers.guarded("restore a prefix"):
            try:
                restore.advance()
                if restore.blocks_left:
                    return not restore.awaited
            except LostBlockError:
                next_attempt = attempt + 1
        del self._restores[request]
        request.is_fetching = False
        request.stop()
        request.start()
        self.admit(request, next_attempt)
        return True

    def _longest(self, request: Request, chain: BlockChain, shortest: int) -> int:
        """Return the longest length that the pool and the tiers between them let a request resume from, or 0."""
        if (limit := request.reusable()) < shortest:
            return 0
        slots = [slot for _, slot in self._kv.match_prefix(request.scope(), request.tokens[:limit])]

        def is_there(rows: Rows) -> bool:
            return is_in_pool(self._kv, slots, rows) or chain.find(rows, self.tiers.has) is not None

        return chain.longest(shortest, limit, is_there)

    def _trail(self, request: Request) -> Trail:
        is_long = bool(request.sequence.is_long)
        return Trail(self._chain(request, is_long), is_long, time.time_ns())

    def _chain(self, request: Request, is_long: bool) -> BlockChain:
        """Return a request's blocks. Its adapters count by their content, in the order in which they were loaded."""
        adapters = [[one.fingerprint, one.weights.digest] for one in request.adapters]
        root = json.dumps([self._identity, adapters, is_long, request.tokens[: request.encoder_length]])
        specs = [group.spec for group in self._kv.groups]
        return BlockChain(root.encode(), request.tokens, specs, request.encoder_length)


def _identity(runner: ModelRunner, config: EngineConfig) -> str:
    """Return a hash of all that the cache's values depend on, apart from a request.

    Where logits repeat bit for bit, that includes how each layer's device rounds. Elsewhere a GPU's rounding depends
    on the batch anyway, so a prefix stays of use when the free memory has given another placement.
    """
    model = runner.model
    keys = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.")}
    devices = [[numerics(key), one.layers, one.expert_layers, one.has_embedding] for key, one in runner.shares.items()]
    facts = [disk_tier.VERSION, source_digest(), model.fingerprint, model.digest, keys, config.cache_types]
    facts.append(sorted(runner.cache.tensors))  # which a draft head adds to
    text = json.dumps(
        [*facts, devices if runner.is_batch_invariant else None],
        sort_keys=True,
        default=lambda x: np.asarray(x).tolist(),
    )
    return hashlib.sha256(text.encode()).hexdigest()
