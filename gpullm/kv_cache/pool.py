"""The allocator of KV cache slots."""

RUN = 16


class SlotPool:
    """A free list of slots, each for one token: a paged KV cache with a page size of 1.

    Aligned runs of slots are only a preference, which keeps a sequence's keys together. The lowest slots go first, so
    that on the host only the pages in use are ever touched.
    """

    def __init__(self, size: int) -> None:
        self.size = self.free_count = size
        # Bytes, because `find` crosses a whole pool in microseconds.
        self._is_free = bytearray([1]) * size + bytes(1)
        self._free_in_run = bytearray([RUN]) * (size // RUN) + bytes([size % RUN])

    def allocate(self, count: int, after: int | None = None) -> list[int]:
        """Return free slots for a sequence whose last one is `after`. The caller has checked `free_count`."""
        taken: list[int] = []
        slot = 0 if after is None else after + 1
        for _ in range(count):
            if not (slot % RUN and self._is_free[slot]):
                run = self._free_in_run.find(RUN)
                slot = run * RUN if run >= 0 else self._is_free.index(1)
            self._is_free[slot] = 0
            self._free_in_run[slot // RUN] -= 1
            taken.append(slot)
            slot += 1
        self.free_count -= count
        return taken

    def free(self, slot: int) -> None:
        """Give a slot back to the pool."""
        self._is_free[slot] = 1
        self._free_in_run[slot // RUN] += 1
        self.free_count += 1
