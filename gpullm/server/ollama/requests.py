"""The bodies of `/api/generate` and `/api/chat`, and their translation into a `GenerationRequest`."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from gpullm.chat import Chat
from gpullm.chat.chat import EFFORTS
from gpullm.engine.processor import Prompt
from gpullm.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from gpullm.server import limits
from gpullm.server.bodies import ANY_OBJECT, FailFastList, NeutralValues, RequestBody, with_schema
from gpullm.server.errors import field_error
from gpullm.server.images import ImageField, message_content
from gpullm.server.ollama.protocol import Options, RunningBody
from gpullm.server.request import GenerationRequest, Overflow
from gpullm.server.service import Service
from gpullm.server.wire import Json
from gpullm.tokenizers import Infill

IMAGE_IN_CONTEXT = -1  # what a reply's `context` has for an image

_SAMPLER_DEFAULTS = {"top_p": 0.9, "min_p": 0.0}  # those of Ollama's that are not also llama.cpp's
_NUM_KEEP = 4
_NO_LIMIT = 2**31  # None would give way to a Modelfile's `num_predict`


class GenerationBody(RunningBody):
    """The fields that `/api/generate` and `/api/chat` share."""

    options: Options = Options()
    stream: bool = True
    format: Any = ""
    think: Any = None
    truncate: bool = True
    shift: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    render_only: bool = Field(False, alias="_debug_render_only")

    @property
    def is_empty(self) -> bool:
        """Whether it only asks for the model to be loaded or unloaded."""
        raise NotImplementedError

    def needs(self) -> dict[str, str]:
        """Return the abilities that the model must have, each with the word that Ollama's refusal has for it."""
        if not (isinstance(self.think, bool | None) or self.think in EFFORTS):
            raise field_error("think", f"think must be true, false or one of {', '.join(EFFORTS)}")
        return {"reasoning": "thinking"} if self.think else {}

    def build_prompt(self, service: Service) -> Prompt:
        """Return the prompt. This may tokenize."""
        raise NotImplementedError

    def task(self, service: Service) -> tuple[list[int], SamplingParams]:
        """Return the prompt's tokens, fitted to the context, and its parameters. Call this in a thread."""
        options, given = self.options, self.options.sampling()
        if options.num_predict is not None:
            given["max_tokens"] = options.num_predict if options.num_predict > 0 else _NO_LIMIT
        if not (self.format in ("", "json") or isinstance(self.format, dict)):
            raise field_error("format", 'format must be "json" or a JSON Schema')
        if self.format != "":
            given = with_schema(given, "format", ANY_OBJECT if self.format in ("json", {}) else self.format)
        given |= _sampler_defaults(service, given) | {"logprobs": self.top_logprobs if self.logprobs else None}
        keep = options.num_keep
        if keep is None:
            keep = service.defaults.params.n_keep or service.llm.preset.parameters.get("num_keep", _NUM_KEEP)
        overflow = Overflow(context_length=options.num_ctx, truncate=self.truncate, shift=self.shift, keep=keep)
        request = GenerationRequest(prompts=[self.build_prompt(service)], sampling=given, overflow=overflow)
        ((tokens, params),) = service.tasks(request)
        assert isinstance(tokens, list)
        return tokens, params

    def ignored_fields(self) -> Iterator[str]:
        yield from super().ignored_fields()
        if self.top_logprobs and not self.logprobs:
            yield "top_logprobs"

    def _reasoning(self, service: Service) -> bool | str | None:
        """Return the `reasoning` of a `Chat`. A model that can think does, unless the client or the server says."""
        is_unset = self.think is None and service.defaults.reasoning is None
        return True if is_unset and "reasoning" in service.llm.chat_abilities else self.think


class GenerateBody(GenerationBody):
    """The body of `/api/generate`."""

    unsupported: ClassVar[NeutralValues] = {"template": ("",)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: FailFastList[ImageField] = []
    context: FailFastList[int] = []

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def needs(self) -> dict[str, str]:
        if IMAGE_IN_CONTEXT in self.context:
            raise field_error("context", "context cannot bring back the image that was in it; use /api/chat")
        return {"generate": "generate", **super().needs(), **({"infill": "insert"} if self.suffix else {})}

    def build_prompt(self, service: Service) -> Prompt:
        prompt = self._own_prompt(service)
        if not self.context:
            return prompt
        tokenizer = service.llm.tokenizer
        tokens = service.llm.prepare(service.chat(prompt) if isinstance(prompt, Chat) else prompt)
        repeats_bos = tokens[:1] == tokenizer.encode("")[:1] == [tokenizer.bos_token]
        tokens[:repeats_bos] = self.context
        return tokens

    def _own_prompt(self, service: Service) -> Prompt:
        if self.raw:
            if self.system or self.context:
                raise field_error("raw", "raw mode does not support template, system, or context")
            return self._around_images(service, self.prompt)
        if self.suffix:
            if self.images:
                raise field_error("images", "images cannot be used with suffix")
            return Infill(self.prompt, self.suffix)
        if service.llm.chat_template is None:
            if self.system:
                raise field_error("system", "system needs a chat template, which this model lacks")
            return self._around_images(service, "".join(f"[img-{at}]" for at in range(len(self.images))) + self.prompt)
        system = [{"role": "system", "content": self.system}] if self.system else []
        question = {"role": "user", "content": message_content([*self.images, self.prompt])}
        return Chat([*system, question], reasoning=self._reasoning(service))

    def _around_images(self, service: Service, text: str) -> Prompt:
        """Return a plain prompt, with each image in the place of its marker."""
        if not self.images:
            return text
        pieces, images = re.split(r"\[img-([0-9]+)]", text), {str(at): x.decoded for at, x in enumerate(self.images)}
        if sorted(pieces[1::2]) != sorted(images):
            raise field_error(
                "images", "a plain prompt needs one marker for each of images: [img-0], [img-1] and so on"
            )
        return service.tokenize_around(pieces[::2], [images[number] for number in pieces[1::2]])

    def ignored_fields(self) -> Iterator[str]:
        yield from super().ignored_fields()
        unused = ("suffix", "think") if self.raw else ("system", "think") if self.suffix else ()
        yield from (name for name in unused if getattr(self, name))


class Message(RequestBody):
    """One message of a chat, in Ollama's format."""

    role: Annotated[str, AfterValidator(str.lower)]
    content: str = ""
    images: FailFastList[ImageField] = []
    thinking: str = Field("", serialization_alias="reasoning_content")
    tool_calls: FailFastList[Json] = []
    tool_name: str = Field("", serialization_alias="name")
    tool_call_id: str = ""

    def in_openai_form(self) -> Json:
        """Return the message under OpenAI's field names, which `Chat` takes."""
        known = self.model_dump(by_alias=True, exclude_defaults=True, exclude={"images", *(self.model_extra or ())})
        return known | {"content": message_content([*self.images, self.content])}


class ChatBody(GenerationBody):
    """The body of `/api/chat`."""

    messages: FailFastList[Message] = Field([], max_length=limits.MAX_MESSAGES)
    tools: FailFastList[Json] = []

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def needs(self) -> dict[str, str]:
        return {"generate": "chat", **super().needs(), **({"tools": "tools"} if self.tools else {})}

    def build_prompt(self, service: Service) -> Prompt:
        last, messages = self.messages[-1], [message.in_openai_form() for message in self.messages]
        continues = last.role == "assistant" and not last.tool_calls
        return Chat(messages, tools=self.tools or None, reasoning=self._reasoning(service), continues=continues)


def _sampler_defaults(service: Service, given: Json) -> Json:
    """Return Ollama's default for each sampler that neither the client, the server nor the model has set."""
    params, llm = service.params(given), service.llm
    if params.samplers is not None or params.mirostat:
        return {}
    return {
        name: value
        for name, value in _SAMPLER_DEFAULTS.items()
        if getattr(params, name) is None
        and name not in llm.preset.parameters
        and f"general.sampling.{name}" not in llm.metadata
    }
