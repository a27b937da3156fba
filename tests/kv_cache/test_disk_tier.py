"""The prompt cache's folder is private, bounded, and safe from damage, kills, a full disk and other processes."""

import errno
import fcntl
import hashlib
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpullm import LLM
from gpullm.kv_cache import disk_tier
from gpullm.kv_cache.disk_tier import DiskTier
from tests.engine.small import IDS, greedy
from tests.models import tiny

SHAPE, LIMIT = (4, 2000), 200_000


def key(number):
    return hashlib.sha256(b"%d" % number).digest()


def rows(number):
    return np.random.default_rng(number).integers(0, 256, SHAPE, np.uint8)


def write(disk, number):
    return disk.write(key(number), rows(number), number)


def present(disk, numbers):
    """Return those of the blocks that are there, each of which must be right."""
    found = {number: block for number in numbers if (block := disk.read(key(number), SHAPE)) is not None}
    assert all(np.array_equal(block, rows(number)) for number, block in found.items())
    return list(found)


def used_bytes(disk):
    return sum(path.lstat().st_blocks * 512 for path in (disk.path, *disk.path.iterdir()))


def run(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], timeout=300, check=False).returncode


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("absent")])
def test_what_is_no_file_is_named_and_leaks_no_descriptor(tmp_path, make):
    disk = DiskTier(tmp_path, LIMIT)
    for name, use in ((f"{key(1).hex()}.kv", lambda: disk.read(key(1), SHAPE)), ("gpullm.ledger", disk.trim)):
        make(disk.path / name)
        with pytest.raises(OSError, match=f"{name} is not a regular file"):
            use()
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(disk.path)]


def test_a_time_in_the_future_and_a_negative_count_do_not_block_writes(tmp_path):
    disk = DiskTier(tmp_path, LIMIT)
    for number in range(30):
        disk.write(key(number), rows(number), 2**62 + number)
    (disk.path / "gpullm.ledger").write_bytes(struct.pack("<qq", -(2**62), 2**62 - 1))
    assert all(write(disk, number) for number in range(30, 40)) and used_bytes(disk) <= LIMIT


def test_the_least_recently_used_go_first(tmp_path):
    disk = DiskTier(tmp_path, LIMIT)
    for number in range(1, 60):
        with disk.touching() as touch:
            assert touch(key(1), number) == (number > 1)
        assert write(disk, number) and used_bytes(disk) <= LIMIT
    kept = present(disk, range(60))
    assert kept == [1, *range(kept[1], 60)] and len(kept) > 18 and disk.known == set(map(key, kept))
    assert not all(disk.write(key(number), rows(number), 0) for number in range(60, 65))  # which are older than all
    assert present(disk, range(60)) == kept
    DiskTier(tmp_path, LIMIT // 4).trim()
    assert used_bytes(disk) <= LIMIT // 4 and present(disk, [59])


def test_a_block_that_could_never_fit_evicts_nothing(tmp_path):
    write(disk := DiskTier(tmp_path, LIMIT), 1)
    with pytest.raises(OSError, match="exceeds prompt_cache_size"):
        disk.write(key(2), np.zeros((1, LIMIT), np.uint8), 2)
    assert present(disk, [1])


def test_it_is_private_whatever_the_umask_and_the_parent(tmp_path):
    tmp_path.chmod(0o777)
    usual = os.umask(0)
    try:
        write(disk := DiskTier(tmp_path, LIMIT), 1)
    finally:
        os.umask(usual)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, disk.path, *disk.path.iterdir())]
    assert modes == [0o777, 0o700, 0o600, 0o600]
    disk.path.chmod(0o755)
    assert present(disk, [1]) and stat.S_IMODE(disk.path.stat().st_mode) == 0o700
    disk.path.chmod(0o770)
    for use in (lambda: DiskTier(tmp_path, LIMIT), lambda: present(disk, [1]), lambda: write(disk, 2)):
        with pytest.raises(PermissionError, match="another user"):
            use()


def test_a_folder_of_another_user_or_a_link_is_refused(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir(0o700)
    (tmp_path / f"gpullm-prefixes-{os.geteuid()}").symlink_to("elsewhere")
    with pytest.raises(OSError, match="prompt_cache cannot use"):
        DiskTier(tmp_path, LIMIT)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user"):
        DiskTier(tmp_path, LIMIT)


def test_no_file_but_its_own_is_touched(tmp_path):
    disk = DiskTier(tmp_path, LIMIT)
    others = [tmp_path / "notes.txt", tmp_path / f"{key(1).hex()}.kv", disk.path / "notes.kv", disk.path / "a.partial"]
    for path in others:
        path.write_bytes(bytes(LIMIT))
        os.utime(path, ns=(0, 0))
    (disk.path / f"{key(1).hex()}.kv").symlink_to(others[0])
    (disk.path / f"{key(0).hex()}.kv").mkdir()
    with disk.touching() as touch:
        touch(key(1), 5)
    with pytest.raises(OSError, match="not a regular file"):
        present(disk, [1])
    for number in range(1, 60):
        write(disk, number)
    DiskTier(tmp_path, 1).trim()
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in others] == [(bytes(LIMIT), 0)] * 4


def test_damage_is_found_and_removed(tmp_path, monkeypatch):
    write(disk := DiskTier(tmp_path, LIMIT), 2)
    path, another = (disk.path / f"{key(number).hex()}.kv" for number in (1, 2))
    with monkeypatch.context() as patch:
        patch.setattr(disk_tier, "VERSION", 2)
        write(disk, 1)
    newer = path.read_bytes()
    write(disk, 1)
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (*range(64), 5000, len(good) - 1)]
    for content in (b"", good[:30], good[:-1], good + b"\0", bytes(len(good)), another.read_bytes(), newer, *flipped):
        path.write_bytes(content)
        with pytest.raises(OSError, match="damaged"):
            present(disk, [1])
        assert not path.exists()


@pytest.mark.parametrize("content", [b"", bytes(16), b"nonsense" * 9])
def test_a_damaged_ledger_is_counted_again(tmp_path, content):
    disk = DiskTier(tmp_path, LIMIT)
    for number in range(40):
        (disk.path / "gpullm.ledger").write_bytes(content)
        assert write(disk, number) and used_bytes(disk) <= LIMIT


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    write(disk := DiskTier(tmp_path / "a" / "b", LIMIT), 1)
    shutil.rmtree(tmp_path / "a")
    assert write(disk, 2) and present(disk, [1, 2]) == [2]


def test_it_leaves_some_of_the_disk_free(tmp_path, monkeypatch):
    disk, others = DiskTier(tmp_path, 100 * LIMIT), [0]

    def space(folder):
        return SimpleNamespace(f_frsize=1, f_blocks=LIMIT, f_bavail=LIMIT - others[0] - used_bytes(disk))

    monkeypatch.setattr(os, "fstatvfs", space)
    for number in range(40):
        assert write(disk, number) and used_bytes(disk) <= LIMIT * 0.95
    others[0] = LIMIT
    with pytest.raises(OSError, match="nearly full"):
        write(disk, 40)


def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", full)
        disk = DiskTier(tmp_path, LIMIT)  # a full disk does not keep a model from loading
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "rename", full)
        write(disk, 1)
    assert [path.name for path in disk.path.iterdir()] == ["gpullm.ledger"] and not disk.known
    assert write(disk, 1)


def test_writers_share_one_bound(tmp_path):
    """A lock belongs to an open file, so threads with a tier each exclude one another as processes do."""

    def work(first):
        disk = DiskTier(tmp_path, LIMIT)
        for number in range(first, 150, 2):
            write(disk, number)
            present(disk, range(max(0, number - 30), number, 7))
        return disk

    with ThreadPoolExecutor(3) as pool:
        disk, *_ = pool.map(work, [0, 1, 1])
    assert used_bytes(disk) <= LIMIT and present(disk, [148, 149]) == [148, 149]


def test_a_suspended_holder_of_the_lock_stops_only_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_tier, "_LOCK_SECONDS", 0.01)
    write(disk := DiskTier(tmp_path, LIMIT), 1)
    with (disk.path / "gpullm.ledger").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="locked"):
            write(disk, 2)
        assert present(disk, [1])
    assert write(disk, 2)


GENERATING = """
import itertools, os, sys
from gpullm import LLM, SamplingParams

model, folder, kills = sys.argv[1:]
renames, rename = itertools.count(1), os.rename
os.rename = lambda *names, **more: os.kill(os.getpid(), 9) if next(renames) == int(kills) else rename(*names, **more)
llm = LLM(model, device="cpu", kv_cache_type="f32", threads=1, prompt_cache=folder)
llm.generate(%r, SamplingParams(max_tokens=1))
"""


@pytest.mark.parametrize(("killed_at", "status", "cached"), [(0, 0, 199), (4, -signal.SIGKILL, 96)])
def test_a_process_that_never_closes_its_model_or_is_killed_while_it_writes(tmp_path, killed_at, status, cached):
    assert run(GENERATING % IDS[:200], tiny.path("llama"), tmp_path, killed_at) == status
    assert len(list(tmp_path.glob("*/*.partial"))) == bool(killed_at)
    with LLM(tiny.path("llama"), device="cpu", kv_cache_type="f32", threads=1, prompt_cache=tmp_path) as llm:
        resumed, cold = (llm.generate(IDS[:200], greedy(3, logprobs=2, cache_prompt=flag)) for flag in (True, False))
    assert (resumed.usage.cached_tokens, resumed.logprobs) == (cached, cold.logprobs)
    assert not list(tmp_path.glob("*/*.partial"))
