"""The control messages between rank 0 and the others.

A message is the length of its JSON, that JSON, and arrays of bytes.
"""

import json
import struct
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from gpullm.ranks.process_groups import MAILBOX_BYTES, NO_TIMEOUT, Mailbox, Outbox, ProcessGroup

_LENGTHS = struct.Struct("<QQ")  # of the whole, and of the JSON
_START_TAG, _REST_TAG = range(2)


class Messages:
    """The channel for control messages. Followers speak only to rank 0. Nobody waits until a message has arrived."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group, self._rank = process_group, process_group.rank()
        peers = [0] if self._rank else range(1, process_group.size())
        self._mailboxes = {peer: Mailbox(process_group, peer, _START_TAG) for peer in peers}
        self._outbox = Outbox(process_group.size())

    def tell(self, content: Any, arrays: Iterable[np.ndarray] = ()) -> None:
        """Send a message to all followers, or as a follower to rank 0."""
        parts = [array.tobytes() for array in arrays]
        text = json.dumps([content, list(map(len, parts))]).encode()
        size = _LENGTHS.size + len(text) + sum(map(len, parts))
        data = torch.frombuffer(bytearray().join([_LENGTHS.pack(size, len(text)), text, *parts]), dtype=torch.uint8)
        self._outbox.next_round()
        for peer in self._mailboxes:
            self._outbox.send(self._process_group, data[:MAILBOX_BYTES], peer, _START_TAG)
            if size > MAILBOX_BYTES:
                self._outbox.send(self._process_group, data[MAILBOX_BYTES:], peer, _REST_TAG)

    def listen(self, peer: int = 0) -> tuple[Any, list[np.ndarray]]:
        """Wait for a peer's next message, and return its content and its arrays, as bytes."""
        start = self._mailboxes[peer].take()
        size, text_size = _LENGTHS.unpack_from(start.data)
        data = np.empty(size, np.uint8)
        data[:MAILBOX_BYTES] = start[:size]
        if size > MAILBOX_BYTES:
            self._process_group.recv([torch.from_numpy(data[MAILBOX_BYTES:])], peer, _REST_TAG).wait(NO_TIMEOUT)
        first = _LENGTHS.size + text_size
        content, sizes = json.loads(data[_LENGTHS.size : first].tobytes())
        return content, [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=first))]

    def answers(self) -> list[Any]:
        """Return the next message of each follower. Only rank 0 calls it."""
        return [self.listen(peer)[0] for peer in self._mailboxes]

    def share(self, content: Any) -> list[Any]:
        """Return every rank's content, in order of rank (an all-gather). Every rank calls it."""
        if self._rank:
            self.tell(content)
            return list(self.listen()[0])
        self.tell(contents := [content, *self.answers()])
        return list(json.loads(json.dumps(contents)))
