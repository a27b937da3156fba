"""The hub's models in gpullm's cache: fetching them, remembering what each name led to, and deleting them.

A repository has the folder `gpullm-hub/models--OWNER--REPO`. Beside its downloads, `converted/` holds what was made of
them, and `names/` a JSON record for each name, which lists the files that the name needs, and the vision projectors
that it could get. A file is deleted with the last name that needs it. Release 0.1 kept a conversion as
`models/OWNER--REPO/TYPE.gguf`, and for a download it kept, in `TYPE.path`, a path into the hub client's cache.

The hub's client is imported only for a download, so that a plain load starts quickly.
"""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpullm.conversion import cached
from gpullm.conversion.mixes import MIXES, canonical_mix
from gpullm.errors import ModelError
from gpullm.files.hub_choice import PEFT_FILES, is_file_name, is_sidecar
from gpullm.files.mmproj_choice import Choice
from gpullm.progress import Progress
from gpullm.storage import atomic_write, cache_root, cannot_write

if TYPE_CHECKING:
    from gpullm.files.hub import Repository

_ROOT = "gpullm-hub"  # and not "hub", which is the hub client's own cache if GPULLM_CACHE is HF_HOME
_RECORD_VERSION = 1
_PARTS = "blobs", "snapshots", "refs", "converted", "names"
_POLL_SECONDS = 0.2
_NAME = re.compile(
    r"((https://)?(hf|huggingface)\.co/)?(?P<repository>[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(@(?P<revision>[^:]+))?(:(?P<tag>[\w-]{1,96}|[^:]{1,1024}\.gguf))?",
    re.ASCII,
)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+-]{0,79}", re.ASCII)


class HubName(NamedTuple):
    """The name of a model on the hub. Its tag is an upper-case type, a file's name or a glob."""

    repository: str
    revision: str | None = None
    tag: str | None = None

    @staticmethod
    def parse(text: str, revision: str | None = None) -> "HubName | None":
        """Parse `[hf.co/]owner/repo[@REVISION][:TAG]`, or return None for any other text."""
        if not (parts := _NAME.fullmatch(text)) or parts["repository"].endswith(".gguf"):
            return None
        if revision is not None and parts["revision"] not in (None, revision):
            raise ValueError(f"{text} names a revision, so it cannot also have the revision {revision}")
        if (revision := parts["revision"] or revision) is not None and not _REVISION.fullmatch(revision):
            raise ValueError(f"a revision is the name of a branch, a tag or a commit, not {revision!r}")
        tag = parts["tag"] and (parts["tag"] if is_file_name(parts["tag"]) else parts["tag"].upper())
        return HubName(parts["repository"], None if revision == "main" else revision, None if tag == "LATEST" else tag)

    def __str__(self) -> str:
        return self.repository + (f"@{self.revision}" if self.revision else "") + (f":{self.tag}" if self.tag else "")

    @property
    def folder(self) -> Path:
        """The repository's folder in the cache."""
        return cache_root() / _ROOT / f"models--{self.repository.replace('/', '--')}"


class HubModel(NamedTuple):
    """What a name has led to."""

    name: HubName
    path: Path  # the GGUF file, or its first shard
    files: list[Path]  # all that it needs in gpullm's cache. The first says what the name means, and dates it.
    is_converted: bool
    commit: str | None = None
    projectors: Choice | None = None  # the vision projectors that it may get, unless it has no record
    mmproj_files: tuple[Path, ...] = ()  # those of `files` that are the downloaded projector and its blob

    @property
    def mmproj(self) -> Path | None:
        """Its vision projector, once that has been downloaded or converted. One of an earlier commit is not it."""
        snapshot = self.name.folder / "snapshots" / str(self.commit)
        current = [file for file in self.mmproj_files if file.is_relative_to(snapshot)]
        return next(filter(os.path.isfile, [cached.mmproj_of(self.path)] if self.is_converted else current), None)


def locate(name: HubName, progress: Progress) -> Path:
    """Return the GGUF file for a name. After the first time this needs no network."""
    if not (model := find(name)):
        with _opened(name, progress) as repository:
            return _fetch(name, repository, progress)

    def convert_again() -> None:
        with _opened_again(model, progress) as repository:
            cached.convert_folder(_download_checkpoint(repository)[0].parent, model.path, progress)

    if model.is_converted and not cached.is_current(model.path, progress):
        cached.reconvert(model.path, convert_again, progress)
    return model.path


def locate_metadata(name: HubName, progress: Progress) -> Path:
    """Return what `locate` would, or for a checkpoint that is not converted yet a folder with all but its weights."""
    if find(name):
        return locate(name, progress)
    with _opened(name, progress) as repository:
        if repository.gguf_files(name.tag):
            return _fetch(name, repository, progress)
        return _download_settings(repository)[0].parent


def checkpoint_folder(name: HubName, progress: Progress) -> Path:
    """Download a repository's safetensors checkpoint, and return its folder."""
    with _opened(name, progress) as repository:
        return _download_checkpoint(repository)[0].parent


def locate_adapter(name: HubName, progress: Progress) -> Path:
    """Download a repository's adapter, and return PEFT's folder, or else a GGUF file."""
    with _opened(name, progress) as repository:
        if not name.tag and repository.has(PEFT_FILES[0]):
            return [repository.download(file) for file in PEFT_FILES][-1].parent
        if not (shards := repository.gguf_files(name.tag)):
            raise ModelError(f"{name} is a whole model, and not an adapter")
        first, *_ = map(repository.download, shards)
        return first


def unquantized(name: HubName, progress: Progress) -> HubName:
    """Return the name of a repository's weights as they were published: its float GGUF file, or else its checkpoint."""
    with _opened(name, progress) as repository:
        if tag := next(filter(repository.has_gguf, ("BF16", "F16", "FP16", "F32")), None):
            return name._replace(tag=tag)
        if repository.has("config.json") and repository.checkpoint_files():
            return name._replace(tag=cached.lossless_type(_download_checkpoint(repository)[0].parent))
    return name


def pull(name: HubName, progress: Progress) -> Path:
    """Bring a name up to date with the hub, and return its GGUF file. Unchanged files are not downloaded again."""
    with _opened(name, progress, needs_hub=True) as repository:
        return _fetch(name, repository, progress)


def fetch_mmproj(model: HubModel, progress: Progress) -> Path:
    """Return a model's vision projector, from the model's own commit. After the first time this needs no network."""
    if model.is_converted:
        return _converted_mmproj(model, progress)
    if path := _still_recorded(model).mmproj:
        return path
    with _opened_again(model, progress) as repository:
        model = _still_recorded(model)
        assert model.projectors and model.projectors.is_certain
        if not (file := next(filter(repository.has, model.projectors.files), None)):
            raise ModelError(
                f"the vision projector of {model.name} has not been downloaded, and the hub cannot provide it now: "
                f"{repository.unreachable}"
            )
        files = _own_files(model.name, [path := repository.download(file)])
        kept = [one for one in model.files[1:] if one not in model.mmproj_files]
        _record(model._replace(files=kept, mmproj_files=tuple(files)))
        return path


def find(name: HubName) -> HubModel | None:
    """Return what a name has led to, if its model is still there."""
    return next(iter(_present(_known(name))), None)


def models() -> list[HubModel]:
    """Return the model of each name that loads without the hub."""
    names = {model.name for folder in _folders() for model in _recorded(folder)}
    for file in (cache_root() / "models").glob("*--*/*"):
        is_default = file.name in ("default.path", f"{cached.DEFAULT_TYPE}.gguf")
        text = file.parent.name.replace("--", "/") + ("" if is_default else f":{file.stem}")
        if file.suffix in (".path", ".gguf") and (name := HubName.parse(text)):
            names.add(name)
    return [model for model in map(find, names) if model]


def remove(name: HubName) -> int:
    """Forget a name, delete the files that no other name needs, and return the bytes freed."""
    with _locked(name.folder, None):
        known = _known(name)
        freed = cached.delete(model.files[0] for model in known)
        freed += _delete_unneeded(name.folder, (file for model in known for file in model.files))
        with suppress(OSError):
            _older_folder(name).rmdir()
        return freed


def unused_bytes() -> int:
    """Return the size of what no name needs: unfinished downloads, and the checkpoints of `gpullm convert`."""
    return sum(cached.own_bytes(file) for folder in _folders() for file in _unneeded(folder, _all_files(folder)))


def remove_unused() -> int:
    """Delete what no name needs, except in a repository that is being fetched, and return the bytes freed."""
    freed = 0
    for folder in _folders():
        with suppress(_BusyError), _locked(folder, None):
            freed += _delete_unneeded(folder, _all_files(folder))
    return freed


class _BusyError(ModelError):
    """Another thread or process is writing to a repository's folder."""


@contextmanager
def _opened(name: HubName, progress: Progress, *, needs_hub: bool = False) -> Iterator["Repository"]:
    """Yield a name's repository, with its folder locked. If that cannot be written, only cached files are offered."""
    from gpullm.files.hub import Repository, one_line

    repository = Repository(name.repository, name.revision, name.folder, progress)
    if needs_hub and repository.unreachable:
        raise ModelError(f"cannot pull {name}, since the hub did not answer: {one_line(repository.unreachable)}")
    repository.warn_if_unreachable()
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(name.folder, progress))
        except OSError as error:
            if needs_hub:
                raise cannot_write(name.folder, error) from None
            repository.use_cache_only(cannot_write(name.folder, error))
        yield repository


def _opened_again(model: HubModel, progress: Progress) -> AbstractContextManager["Repository"]:
    """Open a model's repository at the commit that the model came from."""
    return _opened(model.name._replace(revision=model.commit or model.name.revision), progress)


@contextmanager
def _locked(folder: Path, progress: Progress | None) -> Iterator[None]:
    """Keep other writers out of a repository's folder. Without `progress`, raise instead of waiting for one."""
    (locks := folder.with_name(".locks")).mkdir(parents=True, exist_ok=True)
    repository = folder.name.removeprefix("models--").replace("--", "/")
    with (locks / folder.name).open("a") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if not progress:
                raise _BusyError(f"{repository} is being downloaded or converted; try again when that is over")
            progress(f"Waiting for another download of {repository}", 0, 1)
            time.sleep(_POLL_SECONDS)
        yield


def _fetch(name: HubName, repository: "Repository", progress: Progress) -> Path:
    """Download and convert what is missing, and make the name lead to the result."""
    if shards := repository.gguf_files(name.tag):
        files = [repository.download(file) for file in shards]
        if not repository.unreachable:  # or it could not see all the choices, and the next load must ask again
            projectors, earlier = repository.projectors(shards[0]), find(name)
            # The projector's blob stays until the new commit's is fetched, which is often the same.
            kept = earlier.mmproj_files if earlier and projectors.is_certain else ()
            _record(HubModel(name, files[0], _own_files(name, files), False, repository.commit, projectors, kept))
        return files[0]
    mix, files = canonical_mix(name.tag or cached.DEFAULT_TYPE), _download_checkpoint(repository)
    contents = [(file.name, file.readlink().name if file.is_symlink() else str(file)) for file in files]
    path = name.folder / "converted" / cached.file_name(mix, contents)
    if not cached.is_current(path, progress):
        cached.reconvert(path, lambda: cached.convert_folder(files[0].parent, path, progress), progress)
    folder, needed = files[0].parent, _own_files(name, [*cached.with_manifest(path), *files])
    projectors = Choice([cached.mmproj_of(path).name] if cached.has_vision_tower(folder) else [], is_certain=True)
    _record(HubModel(name, path, needed, True, folder.name, projectors))
    return path


def _converted_mmproj(model: HubModel, progress: Progress) -> Path:
    def checkpoint() -> Path:
        now = _still_recorded(model)
        snapshot = now.name.folder / "snapshots" / str(now.commit)
        files = [file for file in now.files if file.is_relative_to(snapshot)]
        if not (any(_is_weights(file.name) for file in files) and all(map(Path.exists, files))):
            return _download_checkpoint(writing.enter_context(_opened_again(model, progress)))[0].parent
        try:
            writing.enter_context(_locked(model.name.folder, progress))
        except OSError as error:
            raise cannot_write(model.name.folder, error) from None
        return snapshot

    with ExitStack() as writing:
        return cached.fetch_mmproj(model.path, checkpoint, progress)


def _still_recorded(model: HubModel) -> HubModel:
    """Return a model's record as it is now. Raises if the name has come to mean other weights."""
    if not (now := find(model.name)) or now.path != model.path:
        raise ModelError(f"{model.name} was updated or removed after it was loaded; load it again to use its projector")
    return now


def _download_checkpoint(repository: "Repository") -> list[Path]:
    """Download a checkpoint, and return its files with config.json first."""
    settings = _download_settings(repository)
    cached.folder_metadata(settings[0].parent)  # which may refuse it, before the gigabytes
    return settings + [repository.download(file) for file in repository.checkpoint_files() if _is_weights(file)]


def _download_settings(repository: "Repository") -> list[Path]:
    if not (files := repository.checkpoint_files()):
        raise ModelError(f"{repository.name} has no safetensors to convert")
    return [repository.download(file) for file in ("config.json", *files) if not _is_weights(file)]


def _is_weights(file: str) -> bool:
    return file.endswith(".safetensors")


def _record_path(name: HubName) -> Path:
    return name.folder / "names" / f"{cached.short_digest(tuple(name))}.json"


def _own_files(name: HubName, files: list[Path]) -> list[Path]:
    """Return those of these files that are not in the hub client's cache, and then the blobs that they link to."""
    files = [file for file in files if file.is_relative_to(name.folder)]
    return files + [name.folder / "blobs" / file.readlink().name for file in files if file.is_symlink()]


def _record(model: HubModel) -> None:
    """Make a name lead to a model's files, and delete what only its earlier meaning needed."""
    name, folder, earlier = model.name, model.name.folder, _known(model.name)
    if not os.access(folder, os.W_OK):  # a cache that was filled and then made read-only still serves
        return
    record = {
        "version": _RECORD_VERSION,
        "name": str(name),
        "commit": model.commit,
        "path": model.path.relative_to(folder).as_posix(),
        "files": [file.relative_to(folder).as_posix() for file in (*model.files, *model.mmproj_files)],
        "projectors": model.projectors and model.projectors._asdict(),
        "mmproj_files": [file.relative_to(folder).as_posix() for file in model.mmproj_files],
    }
    try:
        with atomic_write(_record_path(name)) as partial:
            partial.write_text(json.dumps(record))
    except OSError as error:
        raise cannot_write(_record_path(name), error) from None
    _delete_unneeded(folder, [file for one in earlier for file in one.files])


def _known(name: HubName) -> list[HubModel]:
    return [model for model in (_read_record(_record_path(name)), *_older_models(name)) if model]


def _read_record(file: Path) -> HubModel | None:
    """Return the model in a record, or None if the record is missing, damaged or of a later version."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        record, folder = json.loads(file.read_bytes()), file.parents[1]
        name, paths = HubName.parse(record["name"]), [record["path"], *record["files"]]
        is_inside = all(path.split("/")[0] in _PARTS and ".." not in path.split("/") for path in paths)
        if record["version"] == _RECORD_VERSION and name and is_inside:
            path, *files = (folder / path for path in paths)
            model = HubModel(name, path, [file, *files], path.parent == folder / "converted", record["commit"])
            projectors = Choice(**record["projectors"]) if record.get("projectors") else None
            downloaded = tuple(folder / path for path in record["files"] if path in record.get("mmproj_files", ()))
            return model._replace(projectors=projectors, mmproj_files=downloaded)
    return None


def _older_models(name: HubName) -> Iterator[HubModel]:
    """Yield what release 0.1 left for a name."""
    if name.revision or is_file_name(name.tag):
        return
    folder = _older_folder(name)
    pointer, mix = folder / f"{name.tag or 'default'}.path", name.tag or cached.DEFAULT_TYPE
    with suppress(OSError):
        path = Path(os.fsdecode(pointer.read_bytes()))
        if not is_sidecar(path.as_posix().rpartition("/snapshots/")[2]):  # it could choose a draft head
            yield HubModel(name, path, [pointer], is_converted=False)
    if _is_mix(mix) and os.path.isfile(path := folder / f"{mix}.gguf"):  # noqa: PTH113
        yield HubModel(name, path, cached.with_manifest(path), is_converted=True)


def _older_folder(name: HubName) -> Path:
    return cache_root() / "models" / name.repository.replace("/", "--")


def _is_mix(text: str) -> bool:
    return text in MIXES or f"{text}_M" in MIXES


def _folders() -> list[Path]:
    return sorted((cache_root() / _ROOT).glob("models--*--*"))


def _recorded(folder: Path) -> list[HubModel]:
    return _present(map(_read_record, folder.glob("names/*.json")))


def _present(models: Iterable[HubModel | None]) -> list[HubModel]:
    return [model for model in models if model and os.path.isfile(model.path)]  # noqa: PTH113


def _all_files(folder: Path) -> list[Path]:
    return [path for part in _PARTS for path in (folder / part).rglob("*") if path.is_symlink() or path.is_file()]


def _unneeded(folder: Path, files: Iterable[Path]) -> list[Path]:
    if any(map(_may_need_anything, folder.glob("names/*.json"))):
        return []
    needed = {file for model in _recorded(folder) for file in model.files}
    return [file for file in files if file not in needed and file.parent != folder / "refs"]


def _may_need_anything(record: Path) -> bool:
    """Return whether a record is a later release's, or cannot be read just now. A damaged one needs nothing."""
    try:
        return bool(json.loads(record.read_bytes())["version"] > _RECORD_VERSION)
    except OSError:
        return True
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _delete_unneeded(folder: Path, files: Iterable[Path]) -> int:
    """Delete those of these files that no record lists, and then the folders that are empty."""
    freed = cached.delete(_unneeded(folder, files))
    if not any(file.parent != folder / "refs" for file in _all_files(folder)):
        freed += cached.delete(folder.glob("refs/*"))
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            Path(parent).rmdir()
    return freed
