"""A file's tokens, and which of them are special. Many files do not say, so some are known by their text."""

import re
from collections.abc import Mapping

import numpy as np
from gguf import TokenType

from gpullm.errors import ModelError
from gpullm.files import Metadata

# For each role, the keys `tokenizer.ggml.*_token_id` that may name its token, and then the texts that it may have.
_ROLES = {
    "bos": ("bos cls", ""),
    "eos": ("eos", ""),
    "unknown": ("unknown", ""),
    "separator": ("seperator separator", ""),
    "eot": (
        "eot",
        "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <end_of_utterance> <EOT> _<EOT> [EOT] <|endoftext|> "
        "<|end_of_text|> <｜end▁of▁sentence｜>",
    ),
    "eom": ("eom", "<|eom_id|>"),
    "fim_prefix": (
        "fim_pre prefix",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    ),
    "fim_suffix": (
        "fim_suf suffix",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    ),
    "fim_middle": (
        "fim_mid middle",
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    ),
    "fim_pad": ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    "fim_repository": ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    "fim_separator": ("fim_sep", "<|file_sep|>"),
}
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_repository", "fim_separator"
_END_TEXTS = {
    *_ROLES["eot"][1].split(),
    *("</s>", "<eos>", "[EOS]", "[e~[", "<turn|>", "<|eot|>", "<|eom_id|>", "<|ifm|im_end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}
_GLM_ENDS = "<|user|>", "<|observation|>"
_EXTRA_END_TEXTS = dict.fromkeys(("flint", "glm4", "chatglm-bpe"), _GLM_ENDS)  # by `tokenizer.ggml.pre`
# gpt-oss and Solar delimit the messages inside one turn with these, which the output parser needs to see.
_CHANNEL_TEXTS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_CHANNEL_ENDS = ("<|return|>", "<|call|>"), ("<|flush|>", "<|calls|>")
# In a vocabulary with one of these, as Gemma 4's, `</s>` is only an HTML tag.
_HTML_INDICATORS = "<|tool_response>", '<rfl:parameter name="'

# No tokenizer makes these of plain text, so they are added tokens, although some exports give them the usual type.
_TURN_MARKER = re.compile(
    r'<[|｜]\w[^\s<>]*>|<\w[^\s<>]*[|｜]>|<\|"\|>|<(start|end)_of_\w+>|<bos>|\[/?(INST|SYSTEM_PROMPT|THINK|ARGS|CALL_ID|\w*TOOL\w*)\]'
)
_SHOWN_MARKER = re.compile("</?(think|tool_call|tool_response)>")
_T5_PADDING = tuple(f"[PAD{token}]" for token in range(32000, 32100))

MAX_TOKEN_BYTES = 1024  # llguidance panics on a longer token


def check_token_length(length: int) -> None:
    """Raise `ModelError` for a token longer than `MAX_TOKEN_BYTES`."""
    if length > MAX_TOKEN_BYTES:
        raise ModelError(f"tokenizer.ggml.tokens has one of length {length:,}, and the limit is {MAX_TOKEN_BYTES:,}")


class Vocabulary:
    """A file's tokens with their types and roles. `ids` has those that plain text may become: all but `control`."""

    def __init__(self, metadata: Metadata) -> None:
        self.texts = metadata.token_texts()
        self.kinds = metadata.numbers("tokenizer.ggml.token_type", len(self.texts), TokenType.NORMAL)
        if metadata.text("general.architecture", "") == "t5" and self.texts[32000:32100] == _T5_PADDING:
            # llama.cpp's converter writes padding in place of T5's sentinels.
            self.texts = (*self.texts[:32000], *(f"<extra_id_{99 - at}>" for at in range(100)), *self.texts[32100:])
            self.kinds[32000:32100] = [TokenType.CONTROL] * 100
        self.ids = ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        if "gpullm.converter_version" not in metadata:  # whose types are the checkpoint's own
            self._retype_markers()
        self.roles: dict[str, int] = {}
        for role, (names, texts) in _ROLES.items():
            keys = [key for name in names.split() if (key := f"tokenizer.ggml.{name}_token_id") in metadata]
            by_text = [ids[text] for text in texts.split() if text in ids]
            if keys or by_text:
                token = metadata.integer(keys[0], minimum=0, maximum=len(self.texts) - 1) if keys else by_text[0]
                self.roles[role] = token
                if token in by_text:  # a key alone may name ordinary text, as RWKV's does for the end of a turn
                    self.kinds[token] = TokenType.CONTROL

        ends = _END_TEXTS.union(_EXTRA_END_TEXTS.get(metadata.text("tokenizer.ggml.pre", ""), ()))
        if metadata.text("general.architecture", "") == "llama4":
            ends.add("<|eom|>")
        shown = {text for text in _CHANNEL_TEXTS if text in ids}
        self._ends, self._false_ends = {ids[text] for text in ends if text in ids}, set[int]()
        for token in self._ends:
            self.kinds[token] = TokenType.CONTROL
        self._ends |= {token for token in metadata.ids("tokenizer.ggml.eos_token_ids") if 0 <= token < len(self.texts)}
        if "<|end|>" in ids and any(all(text in ids for text in texts) for texts in _CHANNEL_ENDS):
            self._false_ends.add(ids["<|end|>"])
            shown.add("<|end|>")
            if self.roles["eot"] == ids["<|end|>"]:
                del self.roles["eot"]
        if all(text in ids for text in ("<|eom|>", "<|eot|>", "<|message|>")):  # Muse goes on after a message's end
            self._false_ends.add(ids["<|eom|>"])
        if "</s>" in ids and any(text in ids for text in _HTML_INDICATORS):
            self._false_ends.add(ids["</s>"])
            self.kinds[ids["</s>"]] = TokenType.NORMAL

        self.control = {ids[text] for text in shown}.union(self.of_kind(TokenType.CONTROL, TokenType.UNKNOWN))
        for text in shown:
            self.kinds[ids[text]] = TokenType.USER_DEFINED
        for token in self.control:
            if ids.get(self.texts[token]) == token:
                del ids[self.texts[token]]

    def of_kind(self, *kinds: TokenType) -> list[int]:
        """Return the ids of the tokens of these types."""
        return list(np.flatnonzero(np.isin(self.kinds, kinds)).tolist())

    def set_default_roles(self, defaults: Mapping[str, int]) -> None:
        """Set default ids for the roles that the file does not fill. An id beyond the vocabulary is ignored."""
        self.roles = {role: token for role, token in defaults.items() if token < len(self.texts)} | self.roles

    def required(self, role: str) -> int:
        """Return the token of a role, or raise `ModelError` if there is none."""
        if role not in self.roles:
            key = f"tokenizer.ggml.{_ROLES[role][0].split()[0]}_token_id"
            raise ModelError(f"{key} is needed but missing, and its default is no token")
        return self.roles[role]

    def end_tokens(self) -> frozenset[int]:
        """Return the tokens that end generation."""
        by_role = {self.roles[role] for role in _END_ROLES if role in self.roles}
        return frozenset((self._ends | by_role) - self._false_ends)

    def _retype_markers(self) -> None:
        for token in [token for token, text in enumerate(self.texts) if text[:1] in "<["]:
            if self.kinds[token] == TokenType.NORMAL and _TURN_MARKER.fullmatch(self.texts[token]):
                self.kinds[token] = TokenType.CONTROL
            elif self.kinds[token] == TokenType.NORMAL and _SHOWN_MARKER.fullmatch(self.texts[token]):
                self.kinds[token] = TokenType.USER_DEFINED
