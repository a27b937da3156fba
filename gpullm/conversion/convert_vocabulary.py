"""From a checkpoint's tokenizer.json to the `tokenizer.*` keys of GGUF."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

import gguf
from gguf import TokenType

from gpullm.errors import ModelError, UnsupportedError
from gpullm.files.checkpoint import Checkpoint
from gpullm.files.pre_tokenizers import DIGIT, GPT2_WORDS, PRE_TOKENIZERS

logger = logging.getLogger(__name__)


def write_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    definition, size = checkpoint.json("tokenizer.json"), checkpoint.config["vocab_size"]
    model = definition["model"]
    if model["type"] != "BPE":
        raise UnsupportedError(f"{checkpoint.folder}: cannot convert a {model['type']} tokenizer")
    ids = model["vocab"] | {added["content"]: added["id"] for added in definition["added_tokens"]}
    if max(ids.values()) >= size:
        raise ModelError(
            f"{checkpoint.folder}: tokenizer.json has the id {max(ids.values())}, but vocab_size is {size}"
        )
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in ids.items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[index], kinds[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in definition["added_tokens"]:
        kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        # SentencePiece joins the pair whose result scores highest, and the merges were listed in that order.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
        writer.add_add_space_prefix(
            any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps)
        )
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(definition))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    _write_special_tokens(writer, checkpoint, definition, ids)


def _write_special_tokens(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, definition: dict[str, Any], ids: dict[str, int]
) -> None:
    settings = checkpoint.json("tokenizer_config.json", required=False)
    named = {}
    for role in ("bos", "eos", "unk", "pad"):
        text = settings.get(f"{role}_token")
        text = text["content"] if isinstance(text, dict) else text
        named[role] = [ids[text]] if text in ids else []
        for config in (checkpoint.config, checkpoint.json("generation_config.json", required=False)):
            listed = config.get(f"{role}_token_id")
            named[role] += [
                id_ for id_ in (listed if isinstance(listed, list) else [listed]) if id_ is not None and id_ >= 0
            ]
    # A chat model may end with any of several tokens, and GGUF has keys for three.
    ends = list(dict.fromkeys(named["eos"]))
    if len(ends) > 3:
        logger.warning("GGUF has room for three tokens that end generation, so %s are left out", ends[3:])
    for role, indexes in (named | {"eot": ends[1:], "eom": ends[2:]}).items():
        if indexes:
            getattr(writer, f"add_{role}_token_id")(indexes[0])
    template: list[dict[str, Any]] = next(
        (step["single"] for step in _steps(definition["post_processor"]) if "single" in step), [{}]
    )
    writer.add_add_bos_token("SpecialToken" in template[0] or bool(settings.get("add_bos_token")))
    writer.add_add_eos_token("SpecialToken" in template[-1] or bool(settings.get("add_eos_token")))
    separate = checkpoint.folder / "chat_template.jinja"
    if chat_template := separate.read_text("utf-8-sig") if separate.exists() else settings.get("chat_template"):
        writer.add_chat_template(chat_template)


def _pre_tokenizer_name(definition: dict[str, Any]) -> str:
    patterns = []
    for step in _steps(definition["normalizer"], definition["pre_tokenizer"]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [GPT2_WORDS] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        elif step["type"] == "Split" and step["behavior"] == "Isolated":
            patterns.append(step["pattern"].get("Regex", ""))
        else:
            patterns.append(json.dumps(step))
    for name, known in PRE_TOKENIZERS.items():
        if known.patterns == tuple(patterns):
            return name
    raise UnsupportedError(f"cannot convert a tokenizer that prepares text by {patterns}")


def _steps(*stages: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The stages of a tokenizer's pipeline, with sequences flattened."""
    for stage in filter(None, stages):
        if stage["type"] == "Sequence":
            yield from _steps(
                *(stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or ())
            )
        else:
            yield stage
