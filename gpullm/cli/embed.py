"""The `gpullm embed` command, which turns texts into vectors."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from typer import Option

from gpullm.cli import options, reading
from gpullm.cli.progress import ProgressDisplay
from gpullm.errors import ContextOverflowError
from gpullm.llm import LLM
from gpullm.progress import track

_BATCH_SIZE = 64


@options.with_option_groups
def embed(
    model: options.RunOptions,
    adapter_options: options.AdapterOptions,
    prompts: Annotated[
        list[str] | None, Option("-p", "--prompt", help="Embed each line of this text. May be repeated.")
    ] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the texts from a file.")] = None,
    separator: Annotated[
        str,
        Option(
            "--embd-separator",
            help="Split the input into texts at this string. '' makes it one text.",
            show_default="a newline",
        ),
    ] = "\n",
    pooling: Annotated[
        Literal["mean", "cls", "last", "none"] | None,
        Option(help="Pool the tokens' vectors this way. none prints one per token.", show_default="the model's"),
    ] = None,
    prompt_name: Annotated[
        str | None,
        Option(
            help="Put the model's prompt of this name, such as query, before each text. '' puts none.",
            show_default="the model's",
        ),
    ] = None,
    norm: Annotated[
        int,
        Option(
            "--embd-normalize",
            min=-1,
            help="Normalize in this p-norm. 0 scales the largest value to 32760, and -1 does not normalize.",
        ),
    ] = 2,
    output_format: Annotated[
        Literal["raw", "array", "json", "json+"],
        Option(
            "--embd-output-format",
            help="Print lines of numbers (raw), a JSON list (array), OpenAI's JSON, or that with cosines (json+).",
        ),
    ] = "raw",
) -> None:
    """Print an embedding for each line of a text.

    The text comes from -p, -f or standard input. A line that is longer than the context is an error, and is never
    truncated.
    """
    name = model.name()
    sources = [reading.required_text(prompt, file) for prompt in prompts or ()] or [reading.required_text(None, file)]
    texts = [text for source in sources for text in (source.split(separator) if separator else [source])]
    while texts and not texts[-1].strip():  # blank ones elsewhere stay, so that each row is that of its line
        texts.pop()
    if not texts:
        raise typer.BadParameter("there is no text to embed")
    with ProgressDisplay() as progress, model.load(progress, name, max_sequences=None, draft=None) as llm:
        adapters, prefix = adapter_options.load(llm), llm.prepare_embedding(prompt_name)
        tokens = [
            prefix.encode(texts[number], partial(_tokens, llm, number))
            for number in track(range(len(texts)), "Tokenizing", progress)
        ]
        parts = [
            llm.embed(tokens[start : start + _BATCH_SIZE], normalize=False, pooling=pooling, adapters=adapters)
            for start in track(range(0, len(tokens), _BATCH_SIZE), "Embedding", progress)
        ]
    _write(_normalized(np.concatenate(parts), norm), output_format)


def _tokens(llm: LLM, number: int, text: str) -> list[int]:
    """Tokenize and check a text, so that a mistake is found before any work and is numbered from 1 as lines are."""
    if not (tokens := llm.tokenizer.encode(text)):
        raise ValueError(f"text {number + 1} is empty, and this model has no vector for that")
    if len(tokens) > llm.context_length:
        raise ContextOverflowError(
            f"text {number + 1} has {len(tokens)} tokens, and the context is {llm.context_length}"
        )
    return tokens


def _normalized(vectors: np.ndarray, norm: int) -> np.ndarray:
    if norm == -1:
        return vectors
    largest = np.abs(vectors).max(axis=1, keepdims=True)
    scaled: np.ndarray = vectors / np.where(largest, largest, 1)  # first, so that no power overflows
    return scaled * 32760 if norm == 0 else scaled / np.maximum(1, np.linalg.norm(scaled, norm, axis=1, keepdims=True))


def _write(vectors: np.ndarray, output_format: str) -> None:
    if output_format == "raw":
        for vector in vectors:
            print(*_shortest(vector))
        return
    rows = list(map(_shortest, vectors))
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    listing: dict[str, object] = {"object": "list", "data": data}
    if output_format == "json+":
        directions = _normalized(vectors, 2)
        listing["cosineSimilarity"] = list(map(_shortest, directions @ directions.T))
    print(json.dumps(rows if output_format == "array" else listing))


def _shortest(vector: np.ndarray) -> list[float]:
    """Return the values with just the digits that tell each float32 from its neighbours."""
    return list(map(float, vector.astype(str)))
