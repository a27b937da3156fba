"""`gpullm run`: continue a prompt."""

import codecs
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.engine import Chunk
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams

_SAMPLING = "Sampling"


@options.with_shared
def run(
    loading: options.Loading,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text to continue, as it is.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a file.")] = None,
    predict: Annotated[
        int, Option("-n", "--n-predict", "--predict", min=-1, help="The most tokens; -1 for no limit.")
    ] = -1,
    threads: Annotated[
        int | None, Option("-t", "--threads", help="By default, the usable cores.", rich_help_panel=options.PANEL)
    ] = None,
    temp: Annotated[float | None, Option(help="0 is greedy. By default 0.8.", rich_help_panel=_SAMPLING)] = None,
    top_k: Annotated[int | None, Option(help="0 is off. By default 40.", rich_help_panel=_SAMPLING)] = None,
    top_p: Annotated[float | None, Option(help="1 is off. By default 0.95.", rich_help_panel=_SAMPLING)] = None,
    min_p: Annotated[float | None, Option(help="0 is off. By default 0.05.", rich_help_panel=_SAMPLING)] = None,
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 for a random one.", rich_help_panel=_SAMPLING)] = -1,
    stop: Annotated[
        list[str] | None, Option(help="End before this text. Repeatable.", rich_help_panel=_SAMPLING)
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never end by itself.", rich_help_panel=_SAMPLING)] = False,
) -> None:
    """Continue a prompt, given by -p, by -f or on standard input.

    A sampler that is not set takes the model file's value, if it has one.
    """
    name, keywords = loading.name(), loading.keywords()
    params = SamplingParams(
        max_tokens=None if predict == -1 else predict,
        temperature=temp,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    text = _read_prompt(prompt, file)
    with ProgressDisplay() as progress, LLM(name, threads=threads, progress=progress, **keywords) as llm:
        for chunk in llm.stream(text, params):
            # As bytes, since a model may say what the locale's encoding cannot.
            sys.stdout.buffer.write(chunk.text.encode())
            sys.stdout.buffer.flush()
        print(flush=True)
        _report(chunk, llm)


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise typer.BadParameter("give the prompt with -p or with -f, not both")
    if prompt is not None:
        return prompt
    if file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("give a prompt with -p, with -f or on standard input")
    data = file.read_bytes() if file else sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file or 'standard input'} is neither UTF-8 nor UTF-16 (at byte {error.start})") from None
    # Editors and `echo` end the text with a newline, which is not meant as a part of the prompt.
    return re.sub("\r\n?", "\n", text).removesuffix("\n")


def _report(last: Chunk, llm: LLM) -> None:
    assert last.usage and last.timings
    prompt, generated, timings = last.usage.prompt_tokens, last.usage.completion_tokens, last.timings
    if prompt + generated == llm.context_length and last.finish_reason == "length":
        print(f"gpullm: warning: the context of {llm.context_length} tokens is full", file=sys.stderr)
    prompt_rate = f" ({prompt / timings.prompt:.0f}/s)" if timings.prompt else ""
    decode_rate = f" ({(generated - 1) / (timings.decode + timings.sampling):.1f}/s)" if timings.decode else ""
    used = ", ".join(share.device for share in llm.placement)
    print(f"{used}: {prompt} prompt tokens{prompt_rate}, {generated} generated{decode_rate}", file=sys.stderr)
