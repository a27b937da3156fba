"""One run of `gpullm quantize`, from its options to its files."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from gpullm.backends.cores import usable_cores
from gpullm.backends.cpu.encoding import HostEncoder
from gpullm.calibration.sensitivity import PROBE_TOKENS, PROBE_TYPE, Probes
from gpullm.calibration.statistics import MAX_ACTIVATION_BYTES, Statistics
from gpullm.calibration.subject import MAX_TEXTS, Subject
from gpullm.calibration.target_size import Budget
from gpullm.config import EngineConfig
from gpullm.conversion.mixes import canonical_mix, is_in_tower
from gpullm.conversion.quantize import Source
from gpullm.conversion.recoding import Options, checked_types
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import imatrix
from gpullm.progress import Progress, no_progress
from gpullm.quant import storage_bytes
from gpullm.quant.feedback import CALIBRATED_ENCODINGS, Importance, Moments

logger = logging.getLogger(__name__)

_ENOUGH_TOKENS = 4096

Shapes = Mapping[str, tuple[int, ...]]


class Calibration(NamedTuple):
    """What the model is measured with. The default is nothing."""

    text: str | None = None
    dataset: str = ""  # the text's name, for the metadata
    max_chunks: int | None = None
    imatrix: Path | None = None  # is written if there is a text, and otherwise read
    device: str | Sequence[str] = "auto"


def quantize(
    model: Path, output: Path, target: str | int, options: Options, calibration: Calibration, progress: Progress
) -> None:
    """Write a model in a mix, or in at most so many bytes."""
    source = Source(model, output, target if isinstance(target, str) else None)
    is_plain = calibration.text is None and not (calibration.imatrix or options.tensor_types or isinstance(target, int))
    if not is_plain and any(re.search(r"\.ffn_up\.0\.weight$", name) for name in source.tensors):
        raise UnsupportedError(
            f"{model} has a tensor for each expert, as the first Mixtral files do, so it cannot be calibrated or given "
            "a target size or types by name; convert its checkpoint again"
        )
    if calibration.text is not None and calibration.imatrix:
        _check_new(calibration.imatrix, output)
    with ExitStack() as resources:
        resources.enter_context(threadpool_limits(options.threads or usable_cores(), "blas"))
        _Job(source, target, options, calibration, progress, resources).run()


class _Job:
    def __init__(
        self,
        source: Source,
        target: str | int,
        options: Options,
        calibration: Calibration,
        progress: Progress,
        resources: ExitStack,
    ) -> None:
        self._source, self._target, self._options, self._calibration = source, target, options, calibration
        self._progress, self._resources = progress, resources
        self._is_calibrated = calibration.text is not None or calibration.imatrix is not None
        mix, metadata = target if isinstance(target, str) else "Q8_0", source.file.metadata
        self._choices = checked_types(mix, metadata, source.tensors, options, is_calibrated=self._is_calibrated)
        self._shapes = {name: tensor.shape for name, tensor in source.tensors.items() if name in self._choices}
        self._guided = [name for name in self._shapes if self._choices[name].dtype in CALIBRATED_ENCODINGS]
        if self._is_calibrated and not self._guided:
            raise ValueError(f"{mix} quantizes no tensor, so there is nothing to calibrate")

    def run(self) -> None:
        (text, dataset, _, path, _), head = self._calibration, self._head()
        importance: Importance | None = None
        head_inputs: Importance | None = None
        if text is not None:
            self._source.record_calibration(dataset, len(self._chunks))
            importance = statistics = Statistics(self._subject, self._chunks, self._shapes, self._progress)
            _warn_of_unknown(self._guided, statistics.names)
            head_inputs = Statistics(self._subject, self._chunks[:1], head, no_progress)
        elif path:
            known = _moments_of(stored := imatrix.read(path), self._shapes, path)
            self._source.record_calibration(stored.dataset, stored.chunks, path)
            _warn_of_unknown(self._guided, known)
            importance = head_inputs = known.get
        spiky_head = next((name for name in head if head_inputs and _is_spiky(head_inputs(name))), None)

        if isinstance(self._target, str):
            mix, types = self._target, self._with_small_blocks(spiky_head) if spiky_head else {}
        else:
            types = self._types_for_size(self._target, importance, spiky_head)
            mix = _nearest_mix(types, self._shapes)
        tensor_types = [*self._options.tensor_types, *((f"^{re.escape(name)}$", x) for name, x in types.items())]
        self._source.write(mix, self._options._replace(tensor_types=tensor_types), self._progress, importance)
        if text is not None and path:
            imatrix.write(path, imatrix.Imatrix(statistics.sums(), dataset, len(self._chunks)), self._subject.context)

    @cached_property
    def _subject(self) -> Subject:
        largest = max((storage_bytes(PROBE_TYPE, shape) for shape in self._shapes.values()), default=0)
        reserved = MAX_ACTIVATION_BYTES * (self._calibration.text is not None) + largest * isinstance(self._target, int)
        config = EngineConfig(device=self._calibration.device, threads=self._options.threads, reserved_bytes=reserved)
        return self._resources.enter_context(closing(Subject(self._source.file.paths[0], config, self._progress)))

    @cached_property
    def _chunks(self) -> list[list[int]]:
        text = self._calibration.text
        if not (text and not text.isspace() and (chunks := self._subject.chunks(text, self._calibration.max_chunks))):
            raise ValueError("the calibration text is empty")
        if (tokens := sum(map(len, chunks))) < _ENOUGH_TOKENS:
            logger.warning("calibrating on only %d tokens; %d or more give a better result", tokens, _ENOUGH_TOKENS)
        return chunks

    def _head(self) -> Shapes:
        """Return the LM head's shape by its name, if its type is ours to choose and could have blocks of 256."""
        name = "output.weight" if "output.weight" in self._shapes else "token_embd.weight"
        is_open = not self._options.pure and not any(re.search(x, name) for x, _ in self._options.tensor_types)
        shape = self._shapes.get(name)
        return {name: shape} if shape and is_open and not shape[-1] % 256 else {}

    def _with_small_blocks(self, head: str) -> dict[str, str]:
        if not (dtype := {"Q6_K": "Q5_1", "Q5_K": "Q5_0"}.get(usual := self._choices[head].dtype)):
            return {}
        logger.info("%s is %s and not %s, since a few of its inputs dwarf the others", head, dtype, usual)
        return {head: dtype}

    def _types_for_size(self, size: int, importance: Importance | None, spiky_head: str | None) -> dict[str, str]:
        budget = Budget(self._source, size, self._options, is_calibrated=self._is_calibrated, spiky_head=spiky_head)
        if self._calibration.text is None:
            texts = self._subject.sample_texts(PROBE_TOKENS)
        else:
            spread = sorted({len(self._chunks) * part // MAX_TEXTS for part in range(MAX_TEXTS)})
            texts = [self._chunks[at][:PROBE_TOKENS] for at in spread]
        with closing(HostEncoder(self._options.threads or usable_cores())) as encoder:
            return budget.spend(Probes(self._subject, texts, encoder, importance), encoder, importance, self._progress)


def _is_spiky(inputs: Sequence[Sequence[Moments]] | None) -> bool:
    """Return whether a matrix's inputs would lose much by being rounded to int8 in blocks of 256.

    llama.cpp rounds them so for weights with such blocks, and GPT-2's head then loses more by that than by all the
    model's weights together. The bound is a noise of 2% of the median input's mean square.
    """
    if not inputs:
        return False
    squares = np.concatenate([band.squares for band in inputs[0]], dtype=np.float64)
    return bool(squares.reshape(-1, 256).max(1).mean() / (12 * 127**2) > 0.02 * np.median(squares))


def _check_new(path: Path, output: Path) -> None:
    if os.path.lexists(path) or path.resolve() == output.resolve():
        raise ValueError(f"with --calibrate, --imatrix names a file to write, and {path} would be lost; name a new one")
    if not os.access(path.parent, os.W_OK):
        raise ModelError(f"cannot write {path}: its folder is missing or read-only")


def _moments_of(stored: imatrix.Imatrix, shapes: Shapes, path: Path) -> dict[str, list[list[Moments]]]:
    known = {}
    for name, shape in shapes.items():
        if not (sums := stored.tensors.get(name)):
            continue
        if sums.squares.size == (size := math.prod(shape[:-2]) * shape[-1]):
            known[name] = [[Moments(row)] for row in np.reshape(sums.squares, (-1, shape[-1]))]
        elif not _is_table(name):  # for which llama.cpp's older files have sums that it ignores itself
            raise ModelError(f"{path} is for another model: it has {sums.squares.size} sums for {name}, not {size}")
    if not known:
        raise ModelError(f"{path} is for another model: it has none of this one's tensors")
    return known


def _is_table(name: str) -> bool:
    return "token_embd" in name


def _warn_of_unknown(names: Collection[str], known: Collection[str]) -> None:
    # It is usual for an importance matrix to lack the LM head.
    usual = [name for name in names if _is_table(name) or is_in_tower(name) or name == "output.weight"]
    if unknown := [name for name in names if name not in known and name not in usual]:
        logger.warning(
            "nothing is known of the inputs of %d of %d matrices, such as %s, so all their columns count alike",
            *(len(unknown), len(names), unknown[0]),
        )


def _nearest_mix(types: Mapping[str, str], shapes: Shapes) -> str:
    """Report the types of a target size, and return the mix that is named for the one with the most weights."""
    weights: Counter[str] = Counter()
    for name, dtype in types.items():
        weights[dtype] += math.prod(shapes[name])
    shares = (f"{count / weights.total():.0%} {dtype}" for dtype, count in weights.most_common())
    logger.info("The types, by their share of the weights: %s", ", ".join(shares))
    usual = max(weights, key=weights.__getitem__, default="Q8_0")
    return canonical_mix("MXFP4_MOE" if usual == "MXFP4" else usual, is_calibrated=True)
