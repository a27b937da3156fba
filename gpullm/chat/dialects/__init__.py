"""The ways in which models write tool calls. Each can read its calls, and write the grammar for them."""

from gpullm.chat.dialects.dialect import Dialect
from gpullm.chat.dialects.gemma import Gemma
from gpullm.chat.dialects.harmony import Harmony
from gpullm.chat.dialects.hermes import Hermes
from gpullm.chat.dialects.llama import Llama
from gpullm.chat.dialects.mistral import MistralArgs, MistralList
from gpullm.chat.dialects.qwen_xml import QwenXml

# A template speaks the first whose signs are all in its source, and that can read the calls that it writes.
DIALECTS = Harmony, Gemma, QwenXml, Hermes, MistralArgs, MistralList, Llama

__all__ = ["DIALECTS", "Dialect"]
