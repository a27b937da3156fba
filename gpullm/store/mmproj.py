"""Finding a model's vision projector: where its name says, inside it, in its repository or checkpoint, or beside it."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gpullm.conversion import cached, hub_models, sources
from gpullm.conversion.hub_models import HubModel, HubName
from gpullm.errors import ModelError
from gpullm.files import GgufFile, Metadata, ProjectorFile, mmproj_choice
from gpullm.files.hub_choice import is_file_name
from gpullm.files.mmproj_choice import Named
from gpullm.files.ollama_vision import has_tower
from gpullm.progress import Progress
from gpullm.store.local_model import LocalModel

logger = logging.getLogger(__name__)

_MAX_LINKS = 40  # in a chain, as on Linux


@dataclass(frozen=True)
class Mmproj:
    """A vision projector, which may not be on this machine yet.

    Attributes:
        name: What to call it in a message.
        fetch: Takes a `Progress` and returns the file, after downloading or converting it if need be.
        path: The file, if it is on this machine.
        doubt: The error that `fetch` raises, if it is not clear which file is the model's own.
    """

    name: str
    fetch: Callable[[Progress], Path]
    path: Path | None = None
    doubt: str | None = None


def find_mmproj(local: LocalModel) -> Mmproj | None:
    """Return a model's projector, or None if it has none that gpullm runs.

    This reads only headers, asks no server, and raises for no file.
    """
    try:
        with closing(GgufFile(local.path, is_mapped=False)) as file:
            if not mmproj_choice.projector_types(file.metadata):
                return None
        return _find(local, file)
    except (ModelError, OSError) as error:
        logger.debug("found no vision projector for %s: %s", local.name, error)
        return None


def mmproj_finder(local: LocalModel) -> Callable[[], Mmproj | None]:
    """Return a function that finds, at some later time, the projector of the weights that a model's file has now."""
    local = replace(local, path=local.path.absolute())  # the working directory may change meanwhile
    written = _written(local.path)

    def find() -> Mmproj | None:
        if (found := find_mmproj(local)) and _written(local.path) != written:
            doubt = f"{local.path} has changed since it was loaded, and its projector may have too; load it again"
            return _refusing(found.name, doubt)
        return found

    return find


def named_mmproj(name: str | os.PathLike[str]) -> Mmproj:
    """Return the projector that a user names: a file, or `owner/repo:FILE.gguf` on the hub."""
    place, _ = sources.parse_name(name)
    if isinstance(place, Path) and not place.is_dir():
        return _at(place)
    if isinstance(place, Path) or not is_file_name(place.tag):
        raise ModelError(f"{name} does not name a vision projector's file; give a path, or owner/repo:FILE.gguf")
    known = hub_models.find(place)
    return Mmproj(str(place), partial(hub_models.locate, place), known.path if known else None)


def _find(local: LocalModel, file: GgufFile) -> Mmproj | None:
    if isinstance(local.mmproj, Path):
        return _at(local.mmproj)
    if local.mmproj:
        return named_mmproj(local.mmproj)
    if has_tower(file):
        return _at(local.path)
    if isinstance(source := local.source, Path):
        return _of_checkpoint(source, local.path) if cached.has_vision_tower(source) else None
    known = hub_models.find(name) if source and (name := HubName.parse(source)) else None
    if known and known.path == local.path and known.projectors:
        return _on_hub(known, file.metadata)
    found = filter(None, (_beside(path, file.metadata) for path in _aliases(local.path)))
    return min(found, key=lambda projector: bool(projector.doubt), default=None)


def _at(path: Path) -> Mmproj:
    path = path.absolute()  # the working directory may change before the first image
    return Mmproj(str(path), lambda progress: path, path)


def _written(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def _doubtful(model: object, candidates: list[str]) -> Mmproj:
    names = " or ".join(candidates)
    problem = f"it is not clear which vision projector belongs to {model}"
    return _refusing(names, f"{problem}; name one with mmproj= or --mmproj, such as {names}")


def _refusing(name: str, doubt: str) -> Mmproj:
    def refuse(progress: Progress) -> Path:
        raise ModelError(doubt)

    return Mmproj(name, refuse, doubt=doubt)


def _of_checkpoint(folder: Path, converted: Path) -> Mmproj:
    path = cached.mmproj_of(converted)
    fetch = partial(sources.folder_mmproj, folder, converted)
    return Mmproj(f"the vision tower of {folder}", fetch, path if path.exists() else None)


def _on_hub(model: HubModel, metadata: Metadata) -> Mmproj | None:
    assert model.projectors
    names = [str(model.name._replace(tag=file)) for file in model.projectors.files]
    if not names:
        return None
    if not model.projectors.is_certain:
        return _doubtful(model.name, names)

    def fetch(progress: Progress) -> Path:
        """Get the file, and check its header, since only its name was known."""
        with closing(ProjectorFile(path := hub_models.fetch_mmproj(model, progress), is_mapped=False)) as file:
            if reason := mmproj_choice.mismatch(metadata, file.metadata):
                raise ModelError(f"{name} is not the projector of {model.name}: {reason}; name another with mmproj=")
        return path

    name = f"the vision tower of {model.name}" if model.is_converted else names[0]
    return Mmproj(name, fetch, model.mmproj)


def _aliases(path: Path) -> Iterator[Path]:
    """Yield a file's path, each path that its links lead through, and its names in a Hugging Face cache's snapshots."""
    yield (path := path.absolute())
    for _ in range(_MAX_LINKS):
        if not path.is_symlink():
            break
        target = path.parent / path.readlink()
        yield (path := target.parent.resolve() / target.name)
    if path.parent.name == "blobs":
        links = sorted(path.parent.with_name("snapshots").rglob("*.gguf"))
        yield from (link for link in links if link.exists() and link.samefile(path))


def _beside(path: Path, model: Metadata) -> Mmproj | None:
    """Return the projector in a model's folder, or in the one above if its folder holds only one quantization."""
    is_published = any(folder.match("models--*/snapshots") for folder in path.parents)
    for folder in [path.parent, path.parent.parent][: 1 + mmproj_choice.is_type_folder(path.parent.name)]:
        files = sorted(
            file for file in (*folder.glob("*.gguf"), *folder.glob("mmproj*/*.gguf")) if file.name != path.name
        )
        names = [file.relative_to(folder).as_posix() for file in files]
        sound, damaged = _fitting(folder, list(filter(mmproj_choice.is_mmproj, names)), model)
        choose = partial(mmproj_choice.choose, Named.of(path.name, model), neighbours=names, is_published=is_published)
        if (choice := choose(sound)).is_certain or (choice := choose(damaged)).is_certain:
            return _at(folder / choice.files[0])  # a damaged one says what is wrong with it at the first image
        if doubtful := choose(sound).files:
            return _doubtful(path, [str(folder / file) for file in doubtful])
    return None


def _fitting(folder: Path, names: list[str], model: Metadata) -> tuple[list[Named], list[Named]]:
    """Return the projectors whose headers agree with a model's, and those that cannot be read."""
    sound, damaged = [], []
    for name in names:
        try:
            with closing(GgufFile(folder / name, is_mapped=False)) as file, suppress(ModelError):
                if not mmproj_choice.mismatch(model, file.metadata):
                    sound.append(Named.of(name, file.metadata))
        except ModelError:
            damaged.append(Named(name))
    return sound, damaged
