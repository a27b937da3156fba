"""The `gpullm info` and `gpullm devices` commands, which show a model, the devices, and how it fits on them."""

import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from gpullm import backends
from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.tables import format_size, print_table
from gpullm.config import EngineConfig
from gpullm.engine import DevicePlan, plan_model
from gpullm.engine.batch import USUAL_BATCH_TOKENS
from gpullm.engine.mtp import add_head
from gpullm.engine.vision_runner import vision_bytes
from gpullm.errors import ModelError
from gpullm.files import GgufFile, ModelFile, ProjectorFile
from gpullm.files.mmproj_choice import projector_type
from gpullm.models import load_model
from gpullm.store import LocalModel, Mmproj, find_mmproj, named_mmproj, resolve
from gpullm.tokenizers import Tokenizer
from gpullm.vision import load_projector

_MAX_ENTRIES = 6
_MAX_CHARACTERS = 100


@options.with_option_groups
def info(
    model: options.PlacementOptions,
    vision: options.VisionOptions,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor too.")] = False,
) -> None:
    """Show a model's metadata, and how it would fit in memory.

    The memory on each device is what `gpullm run` would use with the same options. No weights are read. If the model
    cannot run or does not fit, the error follows the metadata. A vision projector's file (mmproj) may be given instead.
    """
    name, overrides, config = model.name(), model.overrides(), EngineConfig(**model.placement(), **vision.keywords())
    with closing(backends.Devices(model.devices())) as chosen:
        config.check_devices(chosen)
        with ProgressDisplay() as progress:
            local = resolve(name, progress)
            mmproj = named_mmproj(vision.mmproj).fetch(progress) if vision.mmproj else None
        file = ModelFile(local.path, overrides)
        metadata = file.metadata
        _table(("Key", "Value"), ((_printable(key), _format_value(value)) for key, value in metadata.items()))
        if tensors:
            rows = ((_printable(x.name), x.dtype, list(x.shape), format_size(x.size)) for x in file.tensors.values())
            _table(("Tensor", "Format", "Shape", "Size"), rows)
        _formats(file)
        if metadata.get("general.architecture") == "clip":
            print(f"A vision projector: {_projector(local.path)}. A model takes it with --mmproj.")
            return
        if mmproj:
            print(f"Vision projector: {mmproj} ({_projector(mmproj)})\n")
        elif not vision.no_mmproj and (found := find_mmproj(local)):
            print(f"Vision projector: {_found_projector(found, local)}\n")
        decoder = load_model(file)
        Tokenizer(metadata)  # which `run` could refuse too
        if mmproj:
            with closing(ProjectorFile(mmproj)) as weights:
                projector = load_projector(weights, decoder, config.image_max_tokens)
                decoder.vision_bytes = vision_bytes(
                    projector, chosen.chosen[0], config.batch_tokens or USUAL_BATCH_TOKENS
                )
        config = add_head(decoder, None, chosen, local.preset.under_config(config, decoder))
        plan, *_ = plan_model(decoder, chosen, config)
    if decoder.head:
        print("It drafts with its multi-token prediction head, which the sizes below include.")
    print(f"A context of {plan.context_length:,} tokens, with a KV cache in {config.cache_types}:")
    _table(("Device", "Holds", "Weights", "Cache", "Working", "Total", "Free"), map(_device_row, plan.shares.values()))
    if mapped_bytes := sum(share.mapped_bytes for share in plan.shares.values()):
        print(f"The CPU also reads {format_size(mapped_bytes)} of weights from the mapped file, on demand.")


@options.with_option_groups
def devices() -> None:
    """Show the CPU and each GPU.

    Each is listed with its free memory, or with the reason why CUDA cannot be used.
    """
    for found in backends.devices():
        if found.problem:
            print(f"{found.name}: {found.problem}")
        else:
            print(f"{found.name}: {found.description}")
            print(f"  memory: {format_size(found.free_bytes)} free of {format_size(found.total_bytes)}")
            print(f"  features: {' '.join(found.features) or 'none that the kernels use'}")


def _found_projector(found: Mmproj, local: LocalModel) -> str:
    if found.doubt or not found.path:
        return found.doubt or f"{found.name}, which is fetched at the first image"
    place = "inside the model" if found.path == local.path.absolute() else found.name
    try:
        return f"{place} ({_projector(found.path)})"
    except ModelError as error:  # the model still runs on text
        return str(error)


def _projector(path: Path) -> str:
    with closing(ProjectorFile(path)) as file:
        size, metadata = sum(entry.size for entry in file.tensors.values()), file.metadata
    kind, width = projector_type(metadata) or "none", metadata.integer("clip.vision.projection_dim", 0, minimum=0)
    return f"type {_printable(kind)}, {format_size(size)}, for embeddings of {width:,} values"


def _formats(file: GgufFile) -> None:
    totals: dict[str, Counter[str]] = {}
    for entry in sorted(file.tensors.values(), key=lambda entry: entry.dtype):
        totals.setdefault(entry.dtype, Counter()).update(tensors=1, values=prod(entry.shape), size=entry.size)
    if totals:
        totals["All"] = sum(totals.values(), Counter())
        rows = [
            (dtype, x["tensors"], f"{x['values']:,}", format_size(x["size"]), f"{8 * x['size'] / x['values']:.2f}")
            for dtype, x in totals.items()
        ]
        _table(("Format", "Tensors", "Values", "Size", "Bits a value"), rows)


def _device_row(share: DevicePlan) -> tuple[str, ...]:
    parts = {
        "embedding": share.has_embedding,
        f"layers {_ranges(share.layers)}": share.layers,
        f"experts {_ranges(share.expert_layers)}": share.expert_layers,
        f"{share.cached_experts} cached experts each of {_ranges(share.expert_cache_layers)}": share.cached_experts,
        "output": share.has_output,
        f"{len(share.overridden)} matrices by name": share.overridden,
        "vision encoder": share.vision_bytes,
    }
    sizes = share.weight_bytes + share.expert_cache_bytes + share.vision_bytes, share.cache_bytes, share.working_bytes
    held = ", ".join(part for part, is_here in parts.items() if is_here)
    return share.device, held, *map(format_size, (*sizes, sum(sizes), share.free_bytes))


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return " and ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray | tuple):
        first = value[:_MAX_ENTRIES].tolist() if isinstance(value, np.ndarray) else value[:_MAX_ENTRIES]
        rest = f", ... {len(value):,} in all" if len(value) > _MAX_ENTRIES else ""
        return f"[{', '.join(map(reprlib.repr, first))}{rest}]"
    return f"{value:.7g}" if isinstance(value, float) else _printable(str(value))


def _printable(text: str) -> str:
    """Escape and shorten a file's text, so that it cannot move the cursor or break a line."""
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:_MAX_CHARACTERS])
    return shown + (f"... {len(text):,} characters in all" if len(text) > _MAX_CHARACTERS else "")


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print_table(headers, rows)
    print(flush=True)
