"""Tests of the cache folders and of atomic writes."""

import errno
import signal
import subprocess
import sys

import pytest

from gpullm import storage
from gpullm.storage import atomic_write, kernel_cache
from tests.limits import largest_file

KILLED = """
import pathlib, runpy, signal, sys
with runpy.run_path(sys.argv[1])["atomic_write"](pathlib.Path(sys.argv[2])) as partial:
    partial.write_text("half")
    signal.raise_signal(signal.SIGKILL)
"""


@pytest.fixture
def old(tmp_path):
    path = tmp_path / ("m" * 255)  # as long as a name can be
    path.write_text("old")
    return path


def test_killed_writers_leave_the_old_file_and_their_own_do_not_pile_up(old):
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", KILLED, storage.__file__, old]).returncode == -signal.SIGKILL
        assert sorted(path.read_text() for path in old.parent.iterdir()) == ["half", "old"]
    with atomic_write(old) as partial:
        partial.write_text("new")
    assert [path.read_text() for path in old.parent.iterdir()] == ["new"]


def test_a_writer_at_work_is_left_alone(old):
    with atomic_write(old) as slow:
        slow.write_text("slow")
        with atomic_write(old) as quick:
            quick.write_text("quick")
        assert old.read_text() == "quick"
    assert old.read_text() == "slow"


def test_a_write_that_does_not_fit_names_the_file_and_leaves_the_old_one(old):
    with pytest.raises(OSError) as raised, largest_file(1 << 19), atomic_write(old) as partial:
        partial.write_bytes(bytes(1 << 20))
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(old))
    assert [path.read_text() for path in old.parent.iterdir()] == ["old"]


def test_a_read_only_cache_still_gives_its_kernels(tmp_path, monkeypatch):
    def read_only(dir):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setenv("GPULLM_CACHE", str(tmp_path))
    (kernel_cache("cpu") / "kernel.bin").write_text("code")
    monkeypatch.setattr("tempfile.TemporaryFile", read_only)
    assert not kernel_cache("cpu").is_relative_to(tmp_path)
    assert (kernel_cache("cpu") / "kernel.bin").read_text() == "code"
