"""Downloads from the Hugging Face hub, through its own client and cache."""

import errno
import io
import logging
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm

from gpullm.errors import ModelError
from gpullm.files import hub_choice
from gpullm.progress import Progress

logger = logging.getLogger(__name__)

_CHECKPOINT_FILE = re.compile(
    r"model[^/]*\.safetensors(\.index\.json)?|(tokenizer|\w+_config|modules|\w*Pooling/config)\.json"
    r"|chat_template\.(jinja|json)|README\.md"
)
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class Repository:
    """A model repository on the hub, or its cached files if the hub cannot be reached."""

    def __init__(self, name: str, progress: Progress) -> None:
        self.name, self._progress = name, progress
        self._commit: str | None = None  # pinned by the first download, so that a concurrent push cannot mix commits
        with self._translating_errors("no such file or folder, and the hub did not provide it"):
            files, self.is_cached_only = _list_files(name)
        self._files = sorted(files)

    def gguf_files(self, tag: str | None) -> list[str]:
        """Return the shards of the GGUF model that a type or a file's name means, or none if there are safetensors."""
        if shards := hub_choice.choose(self.name, self._files, tag):
            return shards
        is_named = hub_choice.is_file_name(tag)
        if not is_named and "config.json" in self._files and self.checkpoint_files():
            return []
        models = hub_choice.models_in(file for file in self._files if is_named or not hub_choice.is_sidecar(file))
        holder = "the hub's cache has only" if self.is_cached_only else "it has"
        found = ", ".join(models) or ("no GGUF files" if is_named else "neither GGUF files nor safetensors")
        raise ModelError(f"{self.name} has no {tag or 'default'} model; {holder} {found}")

    def checkpoint_files(self) -> list[str]:
        """Return the files that conversion needs besides config.json, or none if there are no safetensors."""
        files = [file for file in self._files if _CHECKPOINT_FILE.fullmatch(file)]
        return files if any(file.endswith(".safetensors") for file in files) else []

    def download(self, file: str) -> Path:
        """Download a file unless it is cached, and return its path."""
        relay, start = _ProgressRelay(f"Downloading {file}", self._progress), time.time()
        try:
            with self._translating_errors(f"cannot download {file}"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Not enough free disk space")  # the error will say so
                path = Path(
                    huggingface_hub.hf_hub_download(
                        self.name,
                        file,
                        revision=self._commit,
                        local_files_only=self.is_cached_only,
                        tqdm_class=relay.bar_class(),
                    )
                )
        finally:
            if relay.failure:  # Xet reports from a thread of its own, where an exception need not end the download
                raise relay.failure from None
        self._commit = path.parents[file.count("/")].name
        _remove_partial_downloads(path, before=start)
        return path

    @contextmanager
    def _translating_errors(self, failure: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`") from None
        except errors.RepositoryNotFoundError:
            raise ModelError(f"{self.name}: no such file or folder, and no such public model on the hub") from None
        except Exception as error:  # the client lets through the errors of whichever HTTP library it is built on
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                place = error.filename or constants.HF_HUB_CACHE
                raise ModelError(f"cannot write to {place}: {error.strerror}; HF_HOME chooses the folder") from error
            # That error blames the connection, whatever the hub answered.
            cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
            raise ModelError(f"{self.name}: {failure}: {_one_line(cause)}") from error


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
                super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False)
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


def _list_files(name: str) -> tuple[list[str], bool]:
    """Return a repository's files, and whether they are only the cached ones because the hub is unreachable."""
    try:
        return huggingface_hub.list_repo_files(name), False
    except errors.RepositoryNotFoundError:  # the hub's own answer, which covers a gated one too
        raise
    except Exception as error:  # of whichever HTTP library the client is built on
        if not (files := _cached_files(name)):
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning(
                "the hub did not answer (%s), so %s is resolved from the local cache", _one_line(error), name
            )
        return files, True


def _cached_files(name: str) -> list[str]:
    with suppress(errors.CacheNotFound):
        for cached in huggingface_hub.scan_cache_dir().repos:
            if (cached.repo_type, cached.repo_id) == ("model", name) and (main := cached.refs.get("main")):
                return [file.file_path.relative_to(main.snapshot_path).as_posix() for file in main.files]
    return []


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or repr(error)


def _remove_partial_downloads(path: Path, before: float) -> None:
    """Delete the partial files of killed processes, since the client starts each download under a new name."""
    with suppress(OSError):
        blob = path.parent / path.readlink()
        for attempt in blob.parent.glob(f"{blob.name}.*.incomplete"):
            if attempt.stat().st_mtime < before:
                attempt.unlink()
