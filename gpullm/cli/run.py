"""`gpullm run`: continue a prompt."""

import codecs
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gpullm.cli.progress import ProgressDisplay
from gpullm.engine import Chunk
from gpullm.llm import LLM
from gpullm.sampling import SamplingParams

_MODEL, _SAMPLING = "Model", "Sampling"


def run(
    model: Annotated[str | None, Argument(help="A GGUF file, a folder of safetensors, or owner/repo[:QUANT].")] = None,
    model_option: Annotated[str | None, Option("-m", "--model", help="The same, as an option.")] = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The text to continue, as it is.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a file.")] = None,
    predict: Annotated[
        int, Option("-n", "--n-predict", "--predict", min=-1, help="The most tokens; -1 for no limit.")
    ] = -1,
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:N or reference.", rich_help_panel=_MODEL)] = "auto",
    context: Annotated[
        int, Option("-c", "--ctx-size", min=0, help="In tokens; 0 for the model's.", rich_help_panel=_MODEL)
    ] = 0,
    threads: Annotated[
        int | None, Option("-t", "--threads", help="By default, the usable cores.", rich_help_panel=_MODEL)
    ] = None,
    cache_type: Annotated[str, Option(help="Of keys and values: f16, bf16 or f32.", rich_help_panel=_MODEL)] = "f16",
    override_kv: Annotated[
        list[str] | None,
        Option(help="KEY=TYPE:VALUE, with int, float, bool or str. Repeatable.", rich_help_panel=_MODEL),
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
    if (model is None) == (model_option is None):
        raise typer.BadParameter("give one model, as the first argument or with -m")
    params = SamplingParams(
        max_tokens=None if predict == -1 else predict,
        temperature=temp,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=None if seed == -1 else seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    overrides, text = dict(map(_override, override_kv or ())), _read_prompt(prompt, file)
    with (
        ProgressDisplay() as progress,
        LLM(
            model or model_option or "",
            device=device,
            context_length=context or None,
            max_sequences=1,
            kv_cache_type=cache_type,
            threads=threads,
            metadata_overrides=overrides,
            progress=progress,
        ) as llm,
    ):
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


def _override(setting: str) -> tuple[str, Any]:
    key, _, typed = setting.partition("=")
    kind, _, value = typed.partition(":")
    parsers: dict[str, Any] = {
        "int": int,
        "float": float,
        "str": str,
        "bool": {"true": True, "false": False}.__getitem__,
    }
    try:
        return key, parsers[kind](value)
    except (KeyError, ValueError):
        raise typer.BadParameter(
            f"--override-kv takes KEY=TYPE:VALUE, such as llama.context_length=int:4096, not {setting!r}"
        ) from None


def _report(last: Chunk, llm: LLM) -> None:
    assert last.usage and last.timings
    prompt, generated, timings = last.usage.prompt_tokens, last.usage.completion_tokens, last.timings
    if prompt + generated == llm.context_length and last.finish_reason == "length":
        print(f"gpullm: warning: the context of {llm.context_length} tokens is full", file=sys.stderr)
    prompt_rate = f" ({prompt / timings.prompt:.0f}/s)" if timings.prompt else ""
    decode_rate = f" ({(generated - 1) / (timings.decode + timings.sampling):.1f}/s)" if timings.decode else ""
    print(f"{llm.device}: {prompt} prompt tokens{prompt_rate}, {generated} generated{decode_rate}", file=sys.stderr)
