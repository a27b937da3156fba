"""The `gpullm batch` command, which generates a result for each row of a file, and can be killed and resumed."""

import hashlib
import itertools
import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer
from typer import Option

from gpullm.backends import automatic_gpus
from gpullm.chat import Chat
from gpullm.cli import options, reading
from gpullm.cli.batch_input import IDS, BatchInput, Row, RowDefaults
from gpullm.cli.batch_output import BatchOutput
from gpullm.cli.chat import REASONING, ReasoningFlag
from gpullm.cli.progress import ProgressDisplay
from gpullm.cli.sampling import GenerationOptions, SamplerOptions
from gpullm.engine import Completion
from gpullm.errors import DeviceError, Error, UnsupportedError
from gpullm.llm import LLM
from gpullm.progress import Progress, no_progress
from gpullm.ranks import RankInfo, is_launched, read_launch
from gpullm.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from gpullm.storage import user_path

logger = logging.getLogger(__name__)

_ROW_ERRORS = Error, TypeError, ValueError
_MAX_WARNINGS = 5
_LOG_SECONDS = 60  # between lines of progress, where there is no terminal for a bar


@dataclass(frozen=True)
class DataParallelOptions(options.RunOptions):
    """The options of a model that each of torchrun's ranks loads for itself, unless it has a split mode."""

    is_data_parallel: ClassVar[bool] = True

    def launch(self) -> RankInfo | None:
        """Return this process's place among those that share the rows, if there are any."""
        return read_launch() if is_launched() and not self.split_mode else None

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        if not (launch := self.launch()) or launch.size == 1:
            return keywords
        if (names := self.devices()) == ["auto"]:
            names = ["cuda" if automatic_gpus() else "cpu"]
        return keywords | {"device": launch.own_device(names), "threads": self.threads or launch.own_cores}


@dataclass(frozen=True)
class SeededOptions(GenerationOptions):
    """The generation options, with a seed that is never random, since a resumed job must draw what it would have."""

    seed: Annotated[
        int,
        Option(
            "-s", "--seed", min=0, help="Derive each row's seed from N and its index.", rich_help_panel="Generation"
        ),
    ] = 0


@options.with_option_groups
def batch(
    model: DataParallelOptions,
    template: options.TemplateOptions,
    generation: SeededOptions,
    samplers: SamplerOptions,
    adapter_options: options.AdapterOptions,
    speculation: options.DraftOptions,
    vision: options.VisionOptions,
    file: Annotated[Path, Option("-f", "--file", help="Read the rows from this JSONL or CSV file.")],
    output: Annotated[Path, Option("-o", "--output", help="Append the results to this JSONL file.")],
    prompt_field: Annotated[
        str | None,
        Option(metavar="NAME", help="Take each prompt from this field.", show_default="prompt or messages"),
    ] = None,
    parallel: Annotated[
        int | None, Option("-np", "--parallel", min=1, help="Run at most N rows at once.", show_default="64")
    ] = None,
    logprobs: Annotated[
        int | None,
        Option(min=0, max=MAX_TOP_LOGPROBS, help="Give each token's log-probability, with N alternatives."),
    ] = None,
    is_chat: Annotated[
        bool,
        options.chat_option("--chat", help="Send each prompt as a user's message. This group's other flags imply it."),
    ] = False,
    system: Annotated[
        str | None,
        options.chat_option("-sys", "--system-prompt", help="Give this system prompt to rows that have none."),
    ] = None,
    system_file: Annotated[
        Path | None, options.chat_option("-sysf", "--system-prompt-file", help="Read the system prompt from a file.")
    ] = None,
    reasoning: ReasoningFlag = "auto",
    chat_template_kwargs: Annotated[
        str | None, options.chat_option(metavar="JSON", help="Pass the variables in this JSON object to the template.")
    ] = None,
) -> None:
    """Generate a result for each row of a JSONL or CSV file.

    A row has a prompt or messages, and may have its own max_tokens, temperature and so on. Each result is appended as
    it finishes, with its row's index, and its text or error. The same command resumes a job that was stopped. Under
    torchrun without --split-mode, the ranks share the rows.
    """
    name, keywords = model.name(), template.keywords() | speculation.keywords() | vision.keywords()
    system = reading.text_or_file(system, system_file, "-sys or -sysf")
    variables = reading.json_object(chat_template_kwargs, "--chat-template-kwargs") if chat_template_kwargs else None
    chat_flags = system, REASONING[reasoning], variables, keywords["chat_template"]
    source = BatchInput(file, prompt_field)
    defaults = RowDefaults(
        params=SamplingParams(
            **generation.keywords(), **samplers.keywords(), logprobs=logprobs, draft_tokens=speculation.draft_tokens
        ),
        is_chat=is_chat or any(flag is not None for flag in chat_flags),
        system=system,
        reasoning=REASONING[reasoning],
        template_variables=variables,
        folder=source.path.parent,
    )
    if user_path(output).exists() and source.path.samefile(user_path(output)):
        raise typer.BadParameter("-f and -o name the same file")
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".gz"):
        raise typer.BadParameter(f"the results are plain JSONL, so -o cannot be a {output.suffix} file")
    rank, ranks = (launch.rank, launch.size) if (launch := model.launch()) else (0, 1)
    survey = source.survey()
    facts = {"input": {"the input's rows": survey.digest}, "settings": _settings(defaults, model, vision)}
    with closing(BatchOutput(output, survey.rows, rank, ranks)) as results, ProgressDisplay() as display:
        results.check(facts)
        progress = no_progress if launch and launch.local_rank else display
        # Host memory would only fill up with prefixes of rows that are done.
        with model.load(progress, name, max_sequences=parallel, cache_ram=0, **keywords) as llm:
            defaults = replace(defaults, params=replace(defaults.params, adapters=adapter_options.load(llm)))
            _check_flags(llm, defaults)
            identity = {f"the model's {part}": one for part, one in llm.identity(defaults.params.adapters).items()}
            results.start(facts | {"model": identity | {"the context length": llm.context_length}})
            _Job(llm, source, defaults, results, f"Rank {rank}: " if ranks > 1 else "").run(progress)
        if results.failed == survey.rows:
            raise ValueError(f"every row has failed; {output} has the errors")


class _Job:
    """Runs the rows that one rank's output lacks."""

    def __init__(self, llm: LLM, source: BatchInput, defaults: RowDefaults, results: BatchOutput, label: str) -> None:
        self._llm, self._source, self._defaults, self._results, self._label = llm, source, defaults, results, label
        self._running: dict[int, Row] = {}  # by their places in the stream of prompts
        self._progress: Progress = no_progress
        self._total, self._done, self._failed, self._logged = results.missing, 0, 0, time.monotonic()

    def run(self, progress: Progress) -> None:
        """Write the result of each row as it finishes."""
        if self._total < len(self._results.own_rows):
            self._log_state()
        self._progress = progress
        for_prompts, for_params = itertools.tee(self._requests())
        prompts, params = (one for one, _ in for_prompts), (one for _, one in for_params)
        try:
            with closing(self._llm.generate_as_completed(prompts, params)) as outcomes:
                for place, outcome in outcomes:
                    # What says nothing about the row is not its result, so that a resumed job runs the row again.
                    is_fatal = isinstance(outcome, DeviceError) or self._llm.failure is not None
                    if isinstance(outcome, Exception) and (is_fatal or not isinstance(outcome, _ROW_ERRORS)):
                        raise outcome
                    self._write(self._running.pop(place), outcome)
        except BaseException:
            self._log_state(" The same command resumes the job.")
            raise
        self._results.sync()
        if self._total or not self._results.own_rows:
            self._log_state()
        if failed := self._results.failed:
            logger.warning("%s%s of the results have an error in place of a text", self._label, f"{failed:,}")

    def _requests(self) -> Iterator[tuple[str | Chat, SamplingParams]]:
        """Yield the request of each row that is left, or write why it has none."""
        places = itertools.count()
        for row in self._source if self._total else ():
            if not self._results.lacks(row.number):
                continue
            self._source.require_unchanged()
            try:
                request = self._defaults.request(row.number, *self._source.split(row))
            except (*_ROW_ERRORS, OSError) as error:  # it may name an image that is not there
                self._write(row, error)
            else:
                self._running[next(places)] = row._replace(fields=_ids(row))
                yield request
        self._source.require_unchanged()

    def _write(self, row: Row, outcome: Completion | Exception) -> None:
        self._results.write(row.number, _ids(row) | _result(row, outcome))
        self._done += 1
        if isinstance(outcome, Exception):
            self._failed += 1
            if self._failed <= _MAX_WARNINGS:
                logger.warning("row %d, on line %d of %s: %s", row.number, row.line, self._source.path, outcome)
        self._progress("Generating", self._done, self._total)
        if not sys.stderr.isatty() and time.monotonic() - self._logged > _LOG_SECONDS:
            self._log_state()

    def _log_state(self, hint: str = "") -> None:
        total, self._logged = len(self._results.own_rows), time.monotonic()
        done = total - self._results.missing
        logger.info("%s%s of %s rows are in %s.%s", self._label, f"{done:,}", f"{total:,}", self._results.path, hint)


def _settings(defaults: RowDefaults, model: options.RunOptions, vision: options.VisionOptions) -> dict[str, Any]:
    """Return the flags that results depend on. Those that change only the speed, or the rounding, are left out."""
    params = defaults.params
    given = {one.name: value for one in fields(params) if (value := getattr(params, one.name)) != one.default}
    keys, values = (one or model.cache_type or "f16" for one in (model.key_cache_type, model.value_cache_type))
    return given | {
        "logit_bias": {token: str(bias) for token, bias in (params.logit_bias or {}).items()} or None,
        "json_schema": None if params.json_schema is None else json.dumps(params.json_schema),  # whose order counts
        "draft_tokens": None,
        "--chat": defaults.is_chat,
        "the system prompt": defaults.system,
        "--reasoning": defaults.reasoning,
        "--chat-template-kwargs": defaults.template_variables,
        "the cache types": [keys, values],
        "--mmproj": False if vision.no_mmproj else vision.mmproj and Path(vision.mmproj).name,
        "--image-max-tokens": vision.image_max_tokens,
    }


def _check_flags(llm: LLM, defaults: RowDefaults) -> None:
    """Raise what would otherwise be the error of every row. A stream is checked when it is made, and runs later."""
    if defaults.is_chat and llm.chat_template is None:
        raise UnsupportedError("this model has no chat template; give --chat-template-file, or use plain prompts")
    llm.stream(*defaults.request(0, "a", {})).close()


def _ids(row: Row) -> dict[str, Any]:
    return {name: row.fields[name] for name in IDS if name in row.fields}


def _result(row: Row, outcome: Completion | Exception) -> dict[str, Any]:
    """Return what goes in the output. It has nothing that differs between runs: no timings, and no random ids."""
    if isinstance(outcome, Exception):
        return {"error": str(outcome)}
    calls = [
        call | {"id": hashlib.sha256(b"%d %d" % (row.number, at)).hexdigest()[: len(call["id"])]}
        for at, call in enumerate(outcome.message.get("tool_calls", ()))
    ]
    extras = {
        "reasoning": outcome.reasoning,
        "tool_calls": calls,
        "logprobs": [one.to_dict() for one in outcome.logprobs or ()],
    }
    return {
        "text": outcome.text,
        **{name: value for name, value in extras.items() if value},
        "finish_reason": outcome.finish_reason,
        "prompt_tokens": outcome.usage.prompt_tokens,
        "completion_tokens": outcome.usage.completion_tokens,
    }
