"""The input of `gpullm batch`: the rows of a JSONL or CSV file, and the request that each stands for."""

import csv
import hashlib
import itertools
import json
import logging
import unicodedata
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpullm.arguments import require_text
from gpullm.chat import Chat
from gpullm.cli import reading
from gpullm.sampling.params import SAMPLER_PARAMETERS, SamplingParams
from gpullm.storage import user_path

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1 << 28
IDS = "id", "custom_id"

_CONSTRAINTS = "json_schema", "grammar", "regex"
_PARAMS = {"max_tokens", "seed", "stop", "ignore_eos", "reasoning_budget", "logprobs", *_CONSTRAINTS}
_PARAMS |= SAMPLER_PARAMETERS.keys()
_CHAT_FIELDS = "system", "tools", "tool_choice"
_TEXT_FIELDS = "grammar", "regex", "system"  # which stay text even if they look like JSON
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MAX_NAMES_SHOWN = 12


class Row(NamedTuple):
    """A row of the input, without its empty fields."""

    number: int  # counting rows from 0
    line: int  # on which it starts, counting from 1
    fields: dict[str, Any]
    error: str = ""  # why it could not be read


class Survey(NamedTuple):
    """What one pass over the input has found."""

    rows: int
    digest: str  # of the fields that are used, so it is the same for the same rows saved in another way


class BatchInput:
    """A JSONL or CSV file, which is read once for each pass, and never held in memory."""

    def __init__(self, path: Path, prompt_field: str | None) -> None:
        self.path = user_path(path)
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"{path} is not a regular file; a job reads its input twice, so it cannot be a pipe")
        with closing(self._lines()) as lines:
            first = next((line.strip() for line in lines if line.strip()), "")
        if not first:
            raise ValueError(f"{path} is empty")
        suffix = self.path.suffix.lower()
        is_json = suffix in (".jsonl", ".ndjson", ".json") or first.startswith(("{", "["))
        self._is_table = suffix in (".csv", ".tsv") or not is_json
        self._prompt_fields = ("prompt", "messages") if prompt_field is None else (self._name(prompt_field),)
        self._used = {*self._prompt_fields, *IDS, *_PARAMS, *_CHAT_FIELDS}
        self._stamp = self._read_stamp()

    def __iter__(self) -> Iterator[Row]:
        for number, (line, fields, error) in enumerate(self._table() if self._is_table else self._objects()):
            yield Row(number, line, fields, error)

    def survey(self) -> Survey:
        """Read the whole file, so that a mistake in its form is found before any work."""
        digest, count, has_prompt, names = hashlib.sha256(), 0, False, dict[str, None]()
        odd_line = 0
        for count, row in enumerate(self, 1):  # noqa: B007
            used = sorted((name, value) for name, value in row.fields.items() if name in self._used)
            digest.update((text := json.dumps(used, ensure_ascii=False)).encode(errors="surrogatepass"))
            if not odd_line and ("\xa0" in text or not unicodedata.is_normalized("NFC", text)):
                odd_line = row.line
            has_prompt = has_prompt or sum(name in row.fields for name in self._prompt_fields) == 1
            if len(names) < 2 * len(self._used):
                names |= dict.fromkeys(row.fields)
        if not count:
            raise ValueError(f"{self.path} has no rows")
        if not has_prompt:
            raise ValueError(f"{self.path}: each row has {self._prompt_trouble(names)}")
        if settings := [name for name in names if name in _PARAMS and name not in self._prompt_fields]:
            logger.info("Rows set their own %s.", ", ".join(settings))
        if unused := [name for name in names if name not in self._used]:
            logger.info("These fields are not used: %s.", _listing(unused))
        if odd_line:
            logger.warning(
                "line %d is the first with no-break spaces or separate accents; they are kept, and give other tokens "
                "than the plain text that they look like",
                odd_line,
            )
        return Survey(count, digest.hexdigest())

    def require_unchanged(self) -> None:
        """Raise if the file has been written to, so that its rows may not be the ones that were surveyed."""
        if self._read_stamp() != self._stamp:
            raise ValueError(f"{self.path} has changed while the job was running")

    def split(self, row: Row) -> tuple[str | list[Any], dict[str, Any]]:
        """Return a row's prompt or messages, and its settings. Raises if it has no request."""
        if row.error:
            raise ValueError(row.error)
        if len(names := [name for name in self._prompt_fields if name in row.fields]) != 1:
            raise ValueError(f"the row has {self._prompt_trouble(row.fields)}")
        prompt = row.fields[names[0]]
        if names[0] == "messages" and isinstance(prompt, str):
            try:
                prompt = json.loads(prompt)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"messages is not a JSON list: {error}") from None
        if not isinstance(prompt, list if names[0] == "messages" else str | list):
            raise TypeError(f"{names[0]} must be a text or a list of messages, not {type(prompt).__name__}")
        given = (name for name in row.fields if name != names[0] and (name in _PARAMS or name in _CHAT_FIELDS))
        return prompt, {name: _setting(name, row.fields[name]) for name in given}

    def _prompt_trouble(self, names: dict[str, Any]) -> str:
        if len(self._prompt_fields) > 1 and all(name in names for name in self._prompt_fields):
            return "both prompt and messages; choose one with --prompt-field"
        others = f", only {_listing(list(names))}; --prompt-field names another field" if names else ""
        return f"no {' or '.join(self._prompt_fields)}{others}"

    def _name(self, name: str) -> str:
        return _typed(name).strip().casefold() if self._is_table else name

    def _read_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _lines(self) -> Generator[str, None, None]:
        return reading.lines(self.path, MAX_ROW_CHARACTERS)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any], str]]:
        """Yield the rows of JSONL. A bad line is a bad row, unless it is the first: then this is some other file."""
        decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
        is_first = True
        for number, line in enumerate(self._lines(), 1):
            if not (text := line.lstrip("\ufeff").strip()):  # files that were joined have a BOM each
                continue
            try:
                value = decoder.decode(text)
                error = "" if isinstance(value, dict) else "not a JSON object, in braces"
            except RecursionError:
                error = "nested too deeply"
            except ValueError as reason:
                error = f"not valid JSON ({str(reason).replace('line 1 ', '')})"
            if error and is_first:
                raise ValueError(
                    f"{self.path}: line {number} is {error}: {text[:40]!r}; JSONL has one whole object on each line"
                )
            fields = {} if error else {name: one for name, one in value.items() if one is not None and one != ""}
            yield number, fields, error and f"the row is {error}"
            is_first = False

    def _table(self) -> Iterator[tuple[int, dict[str, Any], str]]:
        """Yield the rows of CSV. A bad row fails the file, since a stray quote or separator shifts what follows."""
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        lines = enumerate(self._lines(), 1)
        start, header = next(((at, line) for at, line in lines if not _is_above_header(line)), (1, ""))
        separator, names = self._columns(start, header)
        text, latest = itertools.tee(lines)
        reader = csv.reader((line for _, line in text), delimiter=separator, skipinitialspace=True, strict=True)
        first = start + 1
        try:
            for cells in reader:
                *_, (last, line) = itertools.islice(latest, start + reader.line_num + 1 - first)
                # pandas writes an empty value in a lone column as "", which is a row, where a blank line is none.
                if any(map(str.strip, cells)) or (len(names) == 1 and line.strip()):
                    if len(cells) != len(names):
                        raise csv.Error(f"it has {len(cells)} fields, and the header has {len(names)}")
                    yield first, {name: x for name, x in zip(names, map(_typed, cells), strict=True) if x}, ""
                first = last + 1
        except csv.Error as error:
            raise ValueError(
                f"{self.path}: the row on line {first} is not valid CSV: {str(error).replace(_NO_SEPARATOR, ',')}; "
                "put quotes around a text that has separators, line breaks or quotes, and double its own quotes"
            ) from None

    def _columns(self, number: int, header: str) -> tuple[str, list[str]]:
        """Return the separator with which the header has a column of prompts, and the names of all columns."""
        for separator in _SEPARATORS:
            names = list(map(self._name, next(csv.reader([header], delimiter=separator, skipinitialspace=True), ())))
            if not set(names).isdisjoint(self._prompt_fields):
                if twice := next((name for name in sorted(self._used) if names.count(name) > 1), None):
                    raise ValueError(f"{self.path} has two columns named {twice}")
                return separator if len(names) > 1 else _NO_SEPARATOR, names
        raise ValueError(
            f"{self.path}: line {number} must name the columns, and has no {' or '.join(self._prompt_fields)}: "
            f"{header.strip()[:80]!r}; remove what is above the header, or name the column with --prompt-field"
        )


@dataclass(frozen=True, kw_only=True)
class RowDefaults:
    """What the flags say about every row's request.

    Attributes:
        folder: What the paths of images are relative to.
    """

    params: SamplingParams
    is_chat: bool
    system: str | None
    reasoning: bool | str | None
    template_variables: dict[str, Any] | None
    folder: Path

    def request(self, number: int, prompt: str | list[Any], own: dict[str, Any]) -> tuple[str | Chat, SamplingParams]:
        """Return a row's request. Its seed follows from the job's and its number, so no run or rank draws another."""
        system, tools, tool_choice = own.get("system", self.system), own.get("tools"), own.get("tool_choice", "auto")
        changes: dict[str, Any] = dict.fromkeys(() if own.keys().isdisjoint(_CONSTRAINTS) else _CONSTRAINTS)
        changes |= {name: value for name, value in own.items() if name in _PARAMS}
        if changes.get("seed") in (None, -1):
            changes["seed"] = ((self.params.seed or 0) << 32) + number
        params = replace(self.params, **changes)
        if isinstance(prompt, str):
            if not (self.is_chat or own.keys() - _PARAMS):
                return prompt, params
            prompt = [{"role": "user", "content": prompt}]
        messages = list(map(self._with_whole_paths, prompt))
        has_own = messages and isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
        if has_own and "system" in own:
            raise ValueError("the row has both a system field and a system message")
        if system is not None and messages and not has_own:
            require_text("system", system)
            messages.insert(0, {"role": "system", "content": system})
        variables = self.template_variables
        chat = Chat(
            messages, tools=tools, tool_choice=tool_choice, reasoning=self.reasoning, template_variables=variables
        )
        return chat, params

    def _with_whole_paths(self, message: Any) -> Any:
        def found(part: Any) -> Any:
            name = part.get("image") if isinstance(part, dict) else None
            is_path = isinstance(name, str) and not name.startswith(("data:", "http://", "https://"))
            return part | {"image": self.folder / user_path(part["image"])} if is_path else part

        has_parts = isinstance(message, dict) and isinstance(message.get("content"), list)
        return message | {"content": list(map(found, message["content"]))} if has_parts else message


def _is_above_header(line: str) -> bool:
    """Return whether a line is an empty row, or tells Excel the separator."""
    return not line.strip(_SEPARATORS + ' "\n') or (line.startswith("sep=") and len(line.rstrip("\n")) == len("sep=,"))


def _typed(cell: str) -> str:
    """Return a cell without what a spreadsheet hides: spaces around a single line, and accents that are kept apart."""
    return unicodedata.normalize("NFC", cell if "\n" in cell else cell.strip(" "))


def _setting(name: str, value: Any) -> Any:
    """Return a setting in its own type. CSV has only text, and pandas writes 12.0 for 12 in a column with gaps."""
    if isinstance(value, str) and name not in _TEXT_FIELDS and (name != "stop" or value.startswith('["')):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if name == "ignore_eos" else value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listing(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:_MAX_NAMES_SHOWN]) + ", ..." * (len(names) > _MAX_NAMES_SHOWN)
