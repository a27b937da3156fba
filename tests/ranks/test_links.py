"""Links by themselves, with threads as the ranks."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
from torch import distributed

from gpullm.backends import HOST
from gpullm.ranks import RankInfo
from gpullm.ranks.communicators import GlooCommunicator, NcclCommunicator
from gpullm.ranks.messages import Messages
from gpullm.ranks.process_groups import MAILBOX_BYTES, ProcessGroups

TIMEOUT = 3


def test_a_link_outwaits_the_timeout_that_it_connected_with():
    """Or a model that is idle for so long, or has a step that is so slow, would fail."""

    def summed(count):
        def use(link):
            values = np.ones(count, np.float32).view(np.uint8)
            GlooCommunicator(link, HOST.memory).bind_all_reduce(values, values)()
            return set(values.view(np.float32))

        return use

    def passed(wire_of, array_of, sender):
        def use(link):
            wire, values = wire_of(link), array_of([2 * (link.rank() == sender)])
            (wire.send if link.rank() == sender else wire.receive)(values, 1 - link.rank())
            for _ in range(3):
                wire.next_run()
            return set(values.tolist())

        return use

    host = lambda link: GlooCommunicator(link, HOST.memory), lambda values: np.array(values, np.uint8)
    simulated = lambda link: NcclCommunicator(link, link, lambda work: work()), torch.ByteTensor
    uses = [summed(1), summed(MAILBOX_BYTES), lambda link: set(Messages(link).share(2))]
    uses += [passed(*kind, sender) for kind in (host, simulated) for sender in (0, 1)]
    store = distributed.HashStore()
    ranks = [ProcessGroups(store, RankInfo(rank, 2, rank, 2, TIMEOUT, is_pinned=False)) for rank in (0, 1)]
    with ThreadPoolExecutor(2 * len(uses)) as threads:
        try:
            early, late = threads.map(lambda links: [links.gloo(str(at)) for at in range(len(uses))], ranks)
            results = list(map(threads.submit, uses, early))
            time.sleep(TIMEOUT + 0.5)
            results += map(threads.submit, uses, late)
            assert [result.result(60) for result in results] == [{2}] * len(results)
        finally:
            for links in ranks:
                links.close()


def test_an_abort_that_waits_holds_up_neither_the_others_nor_the_end(monkeypatch):
    """NCCL's waits for the device's other work, and until the graphs that captured its own are gone."""
    are_graphs_gone, aborts = threading.Event(), threading.Semaphore(0)

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, *_):
            pass

        def abort(self):
            aborts.release()
            are_graphs_gone.wait()

    monkeypatch.setattr(distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr("gpullm.ranks.process_groups._SECONDS_TO_BREAK", 0)
    links = ProcessGroups(distributed.HashStore(), RankInfo(0, 1, 0, 1, TIMEOUT, is_pinned=False))
    for name in ("upward", "downward"):
        links.nccl(name)
    links.close()
    assert [aborts.acquire(timeout=60) for _ in range(2)] == [True, True]
    are_graphs_gone.set()
