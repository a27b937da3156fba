"""Runs cases in a process of their own, under limits, and starts another when one dies or hangs.

A target is a function of a `Random` and a folder that it may keep files in. It makes one damaged input, and gives a
description of it and a function that feeds it to gpullm. Only that function is timed.
"""

import faulthandler
import logging
import multiprocessing
import resource
import signal
import tempfile
import traceback
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from gpullm import Error
from kernels_cpu.library import Library


class Limits(NamedTuple):
    address_space: int = 4 << 30
    cpu_seconds: float = 2  # of all threads, without the compiling of kernels
    silent_seconds: float = 120  # by the clock, for a deadlock, which uses no CPU


class Report(NamedTuple):
    seed: int
    description: str
    outcome: str
    seconds: float = 0.0
    fault: str = ""


def outcome(run):
    """Run a case, and return its result or the name of gpullm's error. Any other exception propagates."""
    try:
        with np.errstate(all="ignore"):
            return run() or "result"
    except Error as error:
        return type(error).__name__


def supervise(target, seeds, limits):
    """Yield a report for each seed."""
    seeds, context = iter(seeds), multiprocessing.get_context("fork")
    while True:
        with tempfile.TemporaryDirectory(prefix="fuzz-") as folder:
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(target, Path(folder), limits, theirs), daemon=True)
            worker.start()
            theirs.close()
            try:
                for seed in seeds:
                    yield (report := _watch(worker, ours, seed, limits))
                    if report.fault:  # which may have left anything behind
                        break
                else:
                    return
            finally:
                worker.kill()
                worker.join()


def _watch(worker, pipe, seed, limits):
    pipe.send(seed)
    description = "while the case was being made"
    try:
        while pipe.poll(limits.silent_seconds):
            if isinstance(message := pipe.recv(), Report):
                return message
            description = message
    except (EOFError, ConnectionError):
        worker.join()
        if worker.exitcode == -signal.SIGPROF:
            return Report(seed, description, "too slow", limits.cpu_seconds, "it used up its CPU time")
        return Report(seed, description, "crash", fault=f"the process ended with status {worker.exitcode}")
    return Report(seed, description, "hang", fault=f"no answer in {limits.silent_seconds} s")


def _work(target, folder, limits, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (limits.address_space,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable(logging.WARNING)
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # then the signal ends the process, even inside a kernel
    Library._object_code = _off_the_clock(Library._object_code)
    while True:
        description, run = target(Random(seed := pipe.recv()), folder)
        pipe.send(description)
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
        try:
            result, fault = outcome(run), ""
        except BaseException as error:  # as a panic in Rust is
            result, fault = f"foreign {type(error).__name__}", traceback.format_exc(-6)
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(Report(seed, description, result, max(0.0, limits.cpu_seconds - left), fault))


def _off_the_clock(function):
    def paused(*arguments):
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        try:
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_PROF, left)

    return paused
