"""Resumable downloads from the Hugging Face hub, into a folder that has the layout of the hub client's cache.

That cache itself is shared with other programs, so it is only read: a file that it has is linked, and not downloaded.
"""

import errno
import hashlib
import io
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from gpullm.errors import ModelError
from gpullm.files import hub_choice, mmproj_choice
from gpullm.progress import Progress, track
from gpullm.storage import atomic_write, cannot_write

logger = logging.getLogger(__name__)

_CHECKPOINT_FILE = re.compile(
    r"model[^/]*\.safetensors(\.index\.json)?|(tokenizer|\w+_config|modules|\w*Pooling/config)\.json"
    r"|config_sentence_transformers\.json|\w*Dense/(config\.json|model\.safetensors)"
    r"|chat_template\.(jinja|json)|tiktoken\.model|README\.md"
)
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_IDENTIFIER = re.compile(r"[\w-]{1,128}", re.ASCII)  # a commit or an ETag, each of which becomes a file's name
_CHUNK_BYTES = 1 << 24


class _Listed(NamedTuple):
    """A file of a repository: with its SHA-256 if the hub states one, or with its path if only a cache was asked."""

    sha256: str | None = None
    cached: Path | None = None


class Repository:
    """One revision of a model repository on the hub, or its cached files if the hub cannot be reached.

    A download lies in `folder` as `blobs/ETAG`, with a link to it at `snapshots/COMMIT/FILE`. The caller keeps other
    writers out of that folder.
    """

    def __init__(self, name: str, revision: str | None, folder: Path, progress: Progress) -> None:
        self.name, self._revision, self._folder, self._progress = name, revision or "main", folder, progress
        self._shared = Path(constants.HF_HUB_CACHE, folder.name)
        self.commit: str | None = None  # pinned by the first download, so that a concurrent push cannot mix commits
        self.unreachable: Exception | None = None  # why only the cached files are listed
        with self._translating_errors("no such file or folder, and the hub did not provide it"):
            self._files = dict(sorted(self._list_files().items()))

    def gguf_files(self, tag: str | None) -> list[str]:
        """Return the shards of the GGUF model that a type or a file's name means, or none if there are safetensors."""
        if shards := hub_choice.choose(self.name, self._files, tag):
            return shards
        is_named = hub_choice.is_file_name(tag)
        if not is_named and "config.json" in self._files and self.checkpoint_files():
            return []
        if not is_named and hub_choice.PEFT_FILES[0] in self._files:
            raise ModelError(f"{self.name} {hub_choice.IS_AN_ADAPTER}")
        models = hub_choice.models_in(file for file in self._files if is_named or not hub_choice.is_sidecar(file))
        holder = "the hub's cache has only" if self.unreachable else "it has"
        found = ", ".join(models) or ("no GGUF files" if is_named else "neither GGUF files nor safetensors")
        raise ModelError(f"{self.name} has no {tag or 'default'} model; {holder} {found}")

    def has_gguf(self, tag: str) -> bool:
        """Return whether it has a GGUF model of this type."""
        return bool(hub_choice.choose(self.name, self._files, tag))

    def projectors(self, model: str) -> mmproj_choice.Choice:
        """Return the vision projectors that may belong to one of the GGUF files."""
        return mmproj_choice.choose_published(model, self._files)

    def has(self, file: str) -> bool:
        """Return whether a file can be had, which without the hub means that it is cached."""
        return file in self._files

    def checkpoint_files(self) -> list[str]:
        """Return the files that conversion needs besides config.json, or none if there are no safetensors."""
        files = [file for file in self._files if _CHECKPOINT_FILE.fullmatch(file)]
        return files if any(file.endswith(".safetensors") and "/" not in file for file in files) else []

    def download(self, file: str) -> Path:
        """Download what is missing of a file, and return its path."""
        if file not in self._files:
            raise ModelError(f"{self.name} has no {file}")
        if cached := self._files[file].cached:
            return cached
        with self._translating_errors(f"cannot download {file}"):
            address = huggingface_hub.hf_hub_url(self.name, file, revision=self.commit or self._revision)
            found = huggingface_hub.get_hf_file_metadata(address, retry_on_errors=True)
            commit, etag = self.commit or found.commit_hash or "", found.etag or ""
            if not (_IDENTIFIER.fullmatch(commit) and _IDENTIFIER.fullmatch(etag)) or found.size is None:
                raise ValueError("the answer lacks a commit, an ETag or a size")
        self.commit, blob = commit, self._folder / "blobs" / etag
        copies = (blob, self._shared / "blobs" / etag, self._shared / "snapshots" / commit / file)
        if not (source := next((path for path in copies if _size(path) == found.size), None)):
            self._transfer(file, source := blob, found.size)
        link = self._folder / "snapshots" / commit / file
        with self._translating_errors(f"cannot download {file}"):
            if source != blob:
                _link(blob, source.absolute())
            _link(link, Path("../" * (file.count("/") + 2), "blobs", etag))
            with atomic_write(self._folder / "refs" / quote(self._revision, safe="")) as partial:
                partial.write_text(commit)
        return link

    def warn_if_unreachable(self) -> None:
        """Say that only the cache is consulted, unless the user chose that."""
        if self.unreachable and not isinstance(self.unreachable, errors.OfflineModeIsEnabled):
            reason = one_line(self.unreachable)
            logger.warning("the hub did not answer (%s), so %s is resolved from the local cache", reason, self.name)

    def use_cache_only(self, reason: Exception) -> None:
        """Switch to offline mode, which lists only the cached files. If there are none, raise `reason`."""
        self._files, self.unreachable = dict(sorted(self._cached_files(reason).items())), reason

    def _list_files(self) -> dict[str, _Listed]:
        try:
            return {
                entry.path: _Listed(entry.lfs.sha256 if entry.lfs else None)
                for entry in huggingface_hub.list_repo_tree(self.name, revision=self._revision, recursive=True)
                if isinstance(entry, huggingface_hub.hf_api.RepoFile) and not {"", ".."} & {*entry.path.split("/")}
            }
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):  # the hub's own answers
            raise
        except Exception as error:  # of whichever HTTP library the client is built on
            self.unreachable = error
            return self._cached_files(error)

    def _cached_files(self, reason: Exception) -> dict[str, _Listed]:
        files: dict[str, _Listed] = {}
        for folder, ref in ((self._shared, self._revision), (self._folder, quote(self._revision, safe=""))):
            commit = self._revision
            with suppress(OSError, ValueError):
                commit = (folder / "refs" / ref).read_text()
            snapshot = folder / "snapshots" / commit
            paths = filter(Path.is_file, snapshot.rglob("*"))
            files |= {path.relative_to(snapshot).as_posix(): _Listed(cached=path) for path in paths}
        if not files:
            raise reason
        return files

    def _transfer(self, file: str, blob: Path, size: int) -> None:
        """Download a blob, going on from where an earlier attempt ended."""
        partial, relay = blob.with_suffix(".incomplete"), _ProgressRelay(f"Downloading {file}", self._progress)
        try:
            with self._translating_errors(f"cannot download {file}"):
                blob.parent.mkdir(parents=True, exist_ok=True)
                if size > constants.MAX_HTTP_DOWNLOAD_SIZE:
                    self._transfer_with_xet(file, partial, relay)
                else:
                    self._transfer_with_http(file, partial, size, relay)
        finally:
            if relay.failure:  # Xet reports from a thread of its own, where an exception need not end the download
                raise relay.failure from None
        if (wanted := self._files[file].sha256) and _sha256(partial, f"Checking {file}", self._progress) != wanted:
            partial.unlink()
            raise ModelError(f"{self.name}: the download of {file} has the wrong SHA-256, and was deleted; try again")
        partial.replace(blob)

    def _transfer_with_http(self, file: str, partial: Path, size: int, relay: "_ProgressRelay") -> None:
        # The client's own `hf_hub_download` starts again in each process.
        with partial.open("ab" if 0 <= _size(partial) <= size else "wb") as output:
            http_get(
                huggingface_hub.hf_hub_url(self.name, file, revision=self.commit),
                output,
                resume_size=output.tell(),
                headers=build_hf_headers(),
                expected_size=size,
                tqdm_class=relay.bar_class(),
            )

    def _transfer_with_xet(self, file: str, partial: Path, relay: "_ProgressRelay") -> None:
        with tempfile.TemporaryDirectory(dir=partial.parent) as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # the error will say so
            path = huggingface_hub.hf_hub_download(
                self.name, file, revision=self.commit, local_dir=scratch, tqdm_class=relay.bar_class()
            )
            Path(path).replace(partial)

    @contextmanager
    def _translating_errors(self, failure: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`") from None
        except errors.RepositoryNotFoundError:
            raise ModelError(f"{self.name}: no such file or folder, and no such public model on the hub") from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.name} has no branch, tag or commit named {self._revision}") from None
        except Exception as error:  # the client lets through the errors of whichever HTTP library it is built on
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                raise cannot_write(error.filename or self._folder, error) from error
            raise ModelError(f"{self.name}: {failure}: {one_line(error)}") from error


class _ProgressRelay:
    """An adapter from the client's progress bars to a `Progress`.

    Xet has two bars for a file: bytes received and bytes written.
    """

    def __init__(self, stage: str, progress: Progress) -> None:
        self._stage, self._progress = stage, progress
        self._done = self._total = 0
        self.failure: Exception | None = None  # the caller's own exception, by which it abandons the download

    def bar_class(self) -> type[tqdm]:
        relay = self

        class Bar(tqdm):
            """A tqdm that draws nothing. The client reports only to a tqdm."""

            def __init__(self, *, total: int | None = None, initial: int = 0, **style: Any) -> None:
                # On the first line, it would push down a bar that is drawn, which a notebook cannot show.
                super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False, position=100)
                relay._total = relay._total or total or 0

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                relay._report(int(self.n))

        return Bar

    def _report(self, count: int) -> None:
        self._done = max(self._done, min(count, self._total or count))
        try:
            self._progress(self._stage, self._done, self._total or self._done)
        except Exception as error:
            self.failure = error
            raise


def one_line(error: BaseException) -> str:
    """Return an error's message without its line breaks."""
    return " ".join(str(error).split()) or repr(error)


def _size(path: Path) -> int:
    """Return a file's size, or -1 if there is none."""
    try:
        return path.stat().st_size
    except OSError:
        return -1


def _link(link: Path, target: Path) -> None:
    if not link.is_symlink() or link.readlink() != target:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(target)


def _sha256(path: Path, stage: str, progress: Progress) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for _ in track(range(0, _size(path), _CHUNK_BYTES), stage, progress):
            digest.update(file.read(_CHUNK_BYTES))
    return digest.hexdigest()
