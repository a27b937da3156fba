"""The options that say how tokens are picked."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from gpullm.cli.reading import either, json_object
from gpullm.sampling.settings import Settings

_PANEL = "Sampling (where the model's file has a value, that is the default)"

_option = partial(Option, rich_help_panel=_PANEL)
_constraint = partial(Option, rich_help_panel="Structured output")


def _sampler(name: str, *flags: str, help: str) -> Any:
    return _option(*flags, help=help, show_default=f"{getattr(Settings, name):g}")


Real = float | None
Whole = int | None


@dataclass(frozen=True)
class Sampling:
    """The fields have the names of `SamplingParams`, and the flags those of llama.cpp."""

    max_tokens: Annotated[
        int, _option("-n", "--n-predict", "--predict", min=-1, help="The most tokens of a reply; -1 for no limit.")
    ] = -1
    seed: Annotated[int, _option("-s", "--seed", min=-1, help="-1 for a random one.")] = -1
    stop: Annotated[list[str] | None, _option(help="End before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, _option("--ignore-eos", help="Never end by itself.")] = False
    logit_bias: Annotated[
        list[str] | None,
        _option("-l", "--logit-bias", metavar="ID+BIAS", help="As in 15043+1.5, or 15043-inf to ban. Repeatable."),
    ] = None
    temperature: Annotated[Real, _sampler("temperature", "--temp", "--temperature", help="0 is greedy.")] = None
    top_k: Annotated[Whole, _sampler("top_k", help="Keep so many tokens; 0 is off.")] = None
    top_p: Annotated[Real, _sampler("top_p", help="Keep so much probability; 1 is off.")] = None
    min_p: Annotated[Real, _sampler("min_p", help="The least probability, relative to the best; 0 is off.")] = None
    typical_p: Annotated[
        Real,
        _sampler("typical_p", "--typical", "--typical-p", help="Keep so much of the most typical tokens; 1 is off."),
    ] = None
    top_n_sigma: Annotated[
        Real, _sampler("top_n_sigma", "--top-nsigma", "--top-n-sigma", help="Deviations from the best; -1 is off.")
    ] = None
    min_keep: Annotated[Whole, _sampler("min_keep", help="The fewest tokens that a filter leaves.")] = None
    repeat_penalty: Annotated[Real, _sampler("repeat_penalty", help="Divides a repeat's logit; 1 is off.")] = None
    repeat_last_n: Annotated[Whole, _sampler("repeat_last_n", help="The penalties' window; -1 is all.")] = None
    presence_penalty: Annotated[Real, _sampler("presence_penalty", help="Subtracted once from a repeat.")] = None
    frequency_penalty: Annotated[Real, _sampler("frequency_penalty", help="Subtracted for each time.")] = None
    dry_multiplier: Annotated[Real, _sampler("dry_multiplier", help="Penalises repeated phrases; 0 is off.")] = None
    dry_base: Annotated[Real, _sampler("dry_base", help="How fast that grows with their length.")] = None
    dry_allowed_length: Annotated[Whole, _sampler("dry_allowed_length", help="Shorter ones are free.")] = None
    dry_penalty_last_n: Annotated[Whole, _sampler("dry_penalty_last_n", help="DRY's window; -1 is all.")] = None
    dry_sequence_breakers: Annotated[
        list[str] | None,
        _option("--dry-sequence-breaker", help='Ends a phrase. Repeatable, or none. By default newline : " and *.'),
    ] = None
    xtc_probability: Annotated[Real, _sampler("xtc_probability", help="How often to drop the top choices.")] = None
    xtc_threshold: Annotated[Real, _sampler("xtc_threshold", help="The probability of a top choice.")] = None
    dynatemp_range: Annotated[Real, _sampler("dynatemp_range", help="How far entropy moves the temperature.")] = None
    dynatemp_exponent: Annotated[
        Real, _sampler("dynatemp_exponent", "--dynatemp-exp", help="The power of the entropy.")
    ] = None
    mirostat: Annotated[Whole, _sampler("mirostat", help="Its version, 1 or 2; 0 is off.")] = None
    mirostat_tau: Annotated[Real, _sampler("mirostat_tau", "--mirostat-ent", help="Its target, in bits.")] = None
    mirostat_eta: Annotated[Real, _sampler("mirostat_eta", "--mirostat-lr", help="Its learning rate.")] = None
    samplers: Annotated[
        str | None,
        _option("--samplers", "--sampler-seq", "--sampling-seq", help="Which run, in order: 'top_k;temp', or kt."),
    ] = None

    def keywords(self) -> dict[str, Any]:
        """Of `SamplingParams`."""
        breakers = self.dry_sequence_breakers
        return vars(self) | {
            "max_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "stop": self.stop or (),
            "logit_bias": dict(map(_bias, self.logit_bias)) if self.logit_bias else None,
            "dry_sequence_breakers": () if breakers == ["none"] else breakers or None,
        }


@dataclass(frozen=True)
class Constraining:
    grammar: Annotated[str | None, _constraint(help="A GBNF grammar that the text must follow.")] = None
    grammar_file: Annotated[Path | None, _constraint(help="The same, from a file.")] = None
    json_schema: Annotated[
        str | None, _constraint("-j", "--json-schema", help="A JSON Schema; {} allows any JSON.")
    ] = None
    json_schema_file: Annotated[
        Path | None, _constraint("-jf", "--json-schema-file", help="The same, from a file.")
    ] = None
    regex: Annotated[str | None, _constraint(help="A regular expression that the whole text must match.")] = None
    regex_file: Annotated[Path | None, _constraint(help="The same, from a file.")] = None

    def keywords(self) -> dict[str, Any]:
        """Of `SamplingParams`."""
        schema = either(self.json_schema, self.json_schema_file, "--json-schema or --json-schema-file")
        return {
            "grammar": either(self.grammar, self.grammar_file, "--grammar or --grammar-file"),
            "json_schema": None if schema is None else json_object(schema, self.json_schema_file or "--json-schema"),
            "regex": either(self.regex, self.regex_file, "--regex or --regex-file"),
        }


def _bias(setting: str) -> tuple[int, float]:
    if not (parts := re.fullmatch(r"([0-9]{1,10})(-inf|[-+]([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?)", setting)):
        raise typer.BadParameter(f"--logit-bias takes a token's id and a bias, as in 15043+1.5, not {setting!r}")
    return int(parts[1]), float(parts[2])
