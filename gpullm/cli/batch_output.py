"""The output of `gpullm batch`: a JSONL file that only grows, and the job file that says whose results those are.

The output itself is the record of what is done, so no kill can leave the two at odds. The job file is a line of JSON
with its version and what the results depend on. After that comes a little-endian CRC-32 for each row of the input: of
its result's text or error, or 0 while it has none. Those tell this job's results from another's that took their place.

Ranks append to one output and never talk to each other. They take turns, and keep other runs out, with record locks on
bytes far beyond the output's end, which the system releases however a process ends.
"""

import errno
import fcntl
import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from gpullm.storage import user_path

VERSION = 1

_TURN = 1 << 60  # the byte that is locked around each write
_RANKS = 1 << 13  # rank R of N locks the byte `_TURN + N * _RANKS + R`
_LINE_START = b'{"index": '
_JOB_START = b'{"version": %d, "facts": ' % VERSION
_SYNC_SECONDS = 5
_BLOCK_BYTES = 1 << 16
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # at which some readers would split
_MISSING, _SUCCEEDED, _FAILED = range(3)


class BatchOutput:
    """One rank's hold on the output of a job. It never changes a whole line that is there."""

    def __init__(self, path: Path, rows: int, rank: int, ranks: int) -> None:
        """Open the output of an input with so many rows. Raises if another run is writing to it."""
        self.path = user_path(path)
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{path} is not a regular file, which a job needs in order to resume")
        self._job_path = Path(f"{self.path.resolve()}.job")
        self._rank, self._ranks, self._states = rank, ranks, bytearray(rows)
        self._checksums_start, self._synced = 0, time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            # Closing any descriptor of a file would release its locks, so all reading goes through this one.
            self._file = files.enter_context(self.path.open("a+b", buffering=0))
            with self._turn():
                self._claim()
                if not self._size() and self._is_alone():
                    self._remove_old_job()
            self._files = files.pop_all()
        self._job: BinaryIO

    @property
    def own_rows(self) -> range:
        """The indexes of this rank's share of the rows."""
        return range(self._rank, len(self._states), self._ranks)

    @property
    def missing(self) -> int:
        """The number of its rows that have no result."""
        return self._states[self._rank :: self._ranks].count(_MISSING)

    @property
    def failed(self) -> int:
        """The number of its rows whose result is an error."""
        return self._states[self._rank :: self._ranks].count(_FAILED)

    def lacks(self, index: int) -> bool:
        """Return whether a row is this rank's, and has no result."""
        return index in self.own_rows and self._states[index] == _MISSING

    def check(self, facts: Mapping[str, Any]) -> None:
        """Raise unless the output is new, or is of a job with these facts. They need not be all of its facts."""
        with self._turn():
            self._check(facts)

    def start(self, facts: Mapping[str, Any]) -> None:
        """Begin the job that has these facts, or read which of its rows are done."""
        with self._turn():
            if not self._check(facts):
                self._job_path.write_text(json.dumps({"version": VERSION, "facts": facts}) + "\n", "ascii")
            with self._job_path.open("rb") as job:
                self._checksums_start = len(job.readline())
            self._job = self._files.enter_context(self._job_path.open("r+b", buffering=0))
            os.fsync(self._job.fileno())
            end = self._end_of_lines()
        self._read_results(end)
        with self._turn():
            self._drop_torn_line()

    def write(self, index: int, result: Mapping[str, Any]) -> None:
        """Append a row's result. It then survives the process, and within seconds the machine too."""
        line = json.dumps({"index": index, **result}, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"
        data = line.encode(errors="backslashreplace")  # which for a lone surrogate is JSON's own escape
        with self._turn():
            self._drop_torn_line()  # of a rank that was killed
            os.pwrite(self._job.fileno(), _checksum(result), self._checksums_start + 4 * index)
            while data:
                data = data[self._file.write(data) :]
        self._states[index] = _FAILED if "error" in result else _SUCCEEDED
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Wait until the results are on the disk."""
        os.fsync(self._job.fileno())
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        self._files.close()

    def _remove_old_job(self) -> None:
        """Remove the job file of an output that was deleted, but no other file that has its name."""
        with suppress(FileNotFoundError), self._job_path.open("rb") as file:
            if not _JOB_START.startswith(file.read(len(_JOB_START))):
                raise ValueError(f"{self._job_path} is in the way of the job file; choose another -o")
            self._job_path.unlink()

    def _check(self, facts: Mapping[str, Any]) -> bool:
        """Compare the facts with the job file's, and return whether there is one."""
        try:
            with self._job_path.open("rb") as file:
                job = json.loads(file.readline())
            if (version := job["version"]) != VERSION:
                raise self._refusal(f"has a job file of version {version!r}, and this gpullm reads version {VERSION}")
            stored = dict(job["facts"])
        except FileNotFoundError:
            if self._size():
                raise self._refusal(
                    f"exists, and there is no {self._job_path.name} to say which job it is of"
                ) from None
            return False
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise self._refusal(f"has a damaged job file, {self._job_path.name}") from None
        # A setting that only one of two releases knows is None in the other.
        differences = [
            _difference(name, stored.get(group, {}).get(name), given.get(name))
            for group, given in json.loads(json.dumps(facts)).items()
            for name in given | stored.get(group, {})
            if stored.get(group, {}).get(name) != given.get(name)
        ]
        if differences:
            raise self._refusal(f"has the results of another job, which differs in {', '.join(differences)}")
        return True

    def _read_results(self, end: int) -> None:
        """Note the rows in the first bytes of the output, and check that each is one of this job's."""
        has_results = is_recognized = False
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            for number, line in enumerate(lines, 1):
                if (end := end - len(line)) < 0:
                    break
                if line.isspace():
                    continue
                try:
                    index, checksum = (result := json.loads(line))["index"], _checksum(result)
                except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
                    index = None
                if type(index) is not int or not 0 <= index < len(self._states):
                    raise ValueError(f"line {number} of {self.path} is not a result of this job; remove it to resume")
                if self._states[index] != _MISSING:
                    raise ValueError(f"line {number} of {self.path} repeats row {index}; remove it to resume")
                # A power cut may have lost the latest checksums.
                stored = os.pread(self._job.fileno(), 4, self._checksums_start + 4 * index)
                if any(stored) and stored != checksum:
                    raise self._refusal(f"has a result on line {number} that this job did not write")
                has_results, is_recognized = True, is_recognized or stored == checksum
                self._states[index] = _FAILED if "error" in result else _SUCCEEDED
        if has_results and not is_recognized:
            raise self._refusal("has results that this job did not write")

    def _drop_torn_line(self) -> None:
        if (end := self._end_of_lines()) < self._size():
            self._file.truncate(end)

    def _end_of_lines(self) -> int:
        """Return where the last whole line ends. Raises unless what follows could be the start of a result."""
        descriptor, end = self._file.fileno(), self._size()
        if not end or os.pread(descriptor, 1, end - 1) == b"\n":
            return end
        while end:
            start = max(0, end - _BLOCK_BYTES)
            end = start + os.pread(descriptor, end - start, start).rfind(b"\n") + 1
            if end > start:
                break
        # After a power cut, a file may end in zeros.
        if not _LINE_START.startswith(os.pread(descriptor, len(_LINE_START), end).rstrip(b"\0")):
            raise ValueError(f"the last line of {self.path} is not a result of this job; remove it to resume")
        return end

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _claim(self) -> None:
        """Lock this rank's byte, unless a process has the same place, or is one of another number of ranks."""
        first = _TURN + self._ranks * _RANKS
        is_free = self._is_unlocked(_TURN + 1, first) and self._is_unlocked(first + _RANKS, _TURN + _RANKS**2)
        if not (is_free and self._try_lock(first + self._rank, 1)):
            raise ValueError(f"another gpullm batch is writing to {self.path}")

    def _is_alone(self) -> bool:
        own = _TURN + self._ranks * _RANKS + self._rank
        return self._is_unlocked(_TURN + 1, own) and self._is_unlocked(own + 1, _TURN + _RANKS**2)

    def _is_unlocked(self, start: int, stop: int) -> bool:
        if is_unlocked := self._try_lock(start, stop - start):
            fcntl.lockf(self._file, fcntl.LOCK_UN, stop - start, start)
        return is_unlocked

    def _try_lock(self, start: int, length: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Keep all other ranks from the two files. Over NFS, the lock also brings in their latest writes."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
            try:
                yield
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
        except OSError as error:
            hint = "; its file system must support locks" * (error.errno in (errno.ENOLCK, errno.ENOSYS))
            raise ValueError(f"cannot write {error.filename or self.path}: {error.strerror}{hint}") from None

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} {reason}; choose another -o, or delete it to start again")


def _checksum(result: Mapping[str, Any]) -> bytes:
    content = result["error"] if "error" in result else result["text"]
    return (zlib.crc32(content.encode(errors="backslashreplace")) or 1).to_bytes(4, "little")


def _difference(name: str, stored: object, given: object) -> str:
    """Name a fact, with its two values unless they are long, as a hash is."""
    was, now = (json.dumps(value) if value is not None else "unset" for value in (stored, given))
    return name if max(len(was), len(now)) > 40 else f"{name} (it was {was}, and is {now})"
