"""`LLM`: a loaded model, and all that callers can do with one."""

import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from functools import partial
from typing import Any, Literal, Self, overload

import numpy as np

from gpullm.arguments import flag, require_text, required_float
from gpullm.backends import SharedResources
from gpullm.chat import Chat
from gpullm.chat.reply import chat_abilities
from gpullm.config import EngineConfig
from gpullm.conversion.adapters import AdapterSource, control_vector
from gpullm.engine import Activity, Chunk, Completion, DevicePlan, TokenLogprob
from gpullm.engine.batch_calls import BatchCalls, CheckedCall, Params, Result
from gpullm.engine.embedding_prompts import EmbeddingPrompt
from gpullm.engine.footprint import abilities
from gpullm.engine.image_prompts import ImageText
from gpullm.engine.instruments import Instruments
from gpullm.engine.processor import Prompt, checked_params, completion
from gpullm.engine.request import Request
from gpullm.errors import UnsupportedError
from gpullm.loading import load, load_adapter
from gpullm.models import Adapter
from gpullm.preset import Preset
from gpullm.progress import Progress, in_notebook, reporting
from gpullm.records import short_repr
from gpullm.sampling import SamplingParams
from gpullm.sampling.params import checked_adapters
from gpullm.sequence import TokenSequence
from gpullm.storage import user_path
from gpullm.store import LocalModel
from gpullm.tokenizers import Tokenizer


class LLM:
    """A language model, loaded on one device or several. Use it as a context manager, or call `close`.

    Any number of threads and tasks may use it at once. Their requests share its steps.

    Args:
        model: A GGUF file (any shard of a split one), a folder of safetensors, a Modelfile, the name of a model that
            Ollama has on this machine, or a hub name, `owner/repo[:QUANT]`. `owner/repo:FILE.gguf` names one of its
            files. Safetensors are converted once and cached, as Q8_0 unless `:QUANT` says otherwise.
        revision: A branch, tag or commit of a model on the hub. Its name may hold that instead: `owner/repo@REVISION`.
        device: `"auto"`, `"cpu"`, `"cuda"`, `"cuda:1"`, a list of those, or `"reference"` (NumPy, for checking
            results). A list shares the layers in its order, and its first is the main one, which has the output.
        gpu_layers: How many of the last layers go to GPUs, or -1 for all. By default as many as fit.
        tensor_split: Each device's share of those layers. By default the devices end up equally full.
        cpu_experts: Keep the experts in host memory: of all layers, or of so many of the first. By default only to fit.
        expert_cache: The MiB of each GPU's memory for recently used experts of those. By default most of what is free.
            With 0, they all run on the CPU, for prompts too.
        override_tensor: The device of the matrices whose names match a regular expression, as `{"ffn_up": "cpu"}`, or
            in llama.cpp's syntax, `"ffn_up=CPU,attn=CUDA1"`. The first match counts.
        split_mode: Share the model between torchrun's processes: `"layer"` is pipeline parallel, and `"row"` is tensor
            parallel. Each has one device, and a share of `tensor_split`. All of them load the model; then rank 0
            uses it, and the others `follow`.
        context_length: The most tokens in one sequence. By default the trained length, up to 32,768, or for an
            encoder up to 8,192.
        max_sequences: The most sequences and requests that hold a cache at once. Further requests wait.
        cache_tokens: The size of the cache that all sequences share.
        batch_tokens: The most tokens in one step. By default 512, or up to 4,096 if the whole model is on GPUs.
        kv_cache_type: `"f16"`, `"bf16"`, `"f32"`, `"q8_0"`, `"q5_1"`, `"q5_0"`, `"q4_1"`, `"q4_0"` or `"iq4_nl"`.
        key_cache_type, value_cache_type: One of those for the keys or the values alone, in place of `kv_cache_type`.
        cache_ram: The MiB of host memory for prefixes that the KV cache evicts: 0 for none, or -1 for as much as is
            safe. By default 8,192, or a quarter of the available memory if that is less.
        prompt_cache: A folder in which prefixes outlive the process. Models and processes may share one.
        prompt_cache_size: The MiB that all prefixes in that folder may take. By default 16,384.
        deterministic: Make logits on CUDA bit for bit independent of batching, chunking and prefix reuse, as they
            always are on the CPU. It costs some speed, and the card is not tuned.
        threads: For work on the CPU. By default the physical cores that the process may use.
        prefill_threads: For steps of more than one token, which gain more from them. By default `threads`.
        numa: On a machine with several NUMA nodes, `"distribute"` spreads pinned threads and the weights that they read
            over all of them, `"isolate"` keeps both on the present one, and `"numactl"` leaves both to the system.
        draft: For speculative decoding. `"auto"` guesses with the model's own multi-token prediction (MTP) head, if it
            has one and while that pays, and `"mtp"` always does. `"lookup"` guesses from the text so far. A name is
            that of a smaller model with the same vocabulary, or of a head in a file of its own. None is off.
        mmproj: The vision projector's file, on disk or as `owner/repo:FILE.gguf`. By default the model's own is found,
            and loaded with the first image. A file, or True to find it, is loaded at once, and its memory is set aside
            before the layers are placed. False refuses images.
        image_max_tokens: The most tokens for one image, which is scaled down to fit. By default the projector's limit.
        chat_template: The text of a Jinja template, to use in place of the file's.
        metadata_overrides: GGUF keys, with values to use in place of the file's. A key may start with `{arch}.`,
            which stands for the model's architecture.
        mmap: Map the file. Without it, every weight is read into memory.
        mlock: Keep the weights that are on the CPU from being swapped out.
        repack: True copies all of the CPU's matrices into the layout that is fastest, and False runs them all from the
            mapped file. By default huge tables stay in the file, and so does whatever the memory has no room for.
        resources: A memory budget and a CPU thread pool to share with other models.
        progress: True draws bars while downloading, converting, loading, compiling, tuning and checking kernels, as
            the default does in a notebook, and False never does. A function is called as `progress(stage, done, total)`
            instead. An exception from it abandons that work, and so does returning False, with a `CancelledError`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | LocalModel,
        *,
        revision: str | None = None,
        device: str | Sequence[str] = "auto",
        gpu_layers: int | None = None,
        tensor_split: Sequence[float] | None = None,
        cpu_experts: bool | int | None = None,
        expert_cache: float | None = None,
        override_tensor: str | Mapping[str, str] | None = None,
        split_mode: str | None = None,
        context_length: int | None = None,
        max_sequences: int | None = None,
        cache_tokens: int | None = None,
        batch_tokens: int | None = None,
        kv_cache_type: str = "f16",
        key_cache_type: str | None = None,
        value_cache_type: str | None = None,
        cache_ram: int | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_size: int | None = None,
        deterministic: bool = False,
        threads: int | None = None,
        prefill_threads: int | None = None,
        numa: str = "distribute",
        draft: str | os.PathLike[str] | None = "auto",
        mmproj: str | os.PathLike[str] | bool | None = None,
        image_max_tokens: int | None = None,
        chat_template: str | None = None,
        metadata_overrides: Mapping[str, Any] | None = None,
        mmap: bool = True,
        mlock: bool = False,
        repack: bool | None = None,
        resources: SharedResources | None = None,
        progress: Callable[[str, int, int], object] | bool | None = None,
    ) -> None:
        config = EngineConfig(
            device=device,
            gpu_layers=gpu_layers,
            tensor_split=tensor_split,
            cpu_experts=cpu_experts,
            expert_cache=expert_cache,
            override_tensor=override_tensor,
            split_mode=split_mode,
            context_length=context_length,
            max_sequences=max_sequences,
            cache_tokens=cache_tokens,
            batch_tokens=batch_tokens,
            kv_cache_type=kv_cache_type,
            key_cache_type=key_cache_type,
            value_cache_type=value_cache_type,
            cache_ram=cache_ram,
            prompt_cache=prompt_cache,
            prompt_cache_size=prompt_cache_size,
            deterministic=deterministic,
            threads=threads,
            prefill_threads=prefill_threads,
            numa=numa,
            draft=draft,
            mmproj=mmproj,
            image_max_tokens=image_max_tokens,
            mmap=mmap,
            mlock=mlock,
            repack=repack,
        )
        if chat_template is not None:
            require_text("chat_template", chat_template)
            if "{{" not in chat_template:
                raise ValueError(f"chat_template must be the text of a Jinja template, not {chat_template[:80]!r}")
        if not isinstance(metadata_overrides, Mapping | None):
            raise TypeError(f"metadata_overrides must be a dict, not {type(metadata_overrides).__name__}")
        overrides = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in (metadata_overrides or {}).items()
        }
        if split_mode and resources is not None:
            raise ValueError("with split_mode, each rank has a device to itself; leave out resources")
        with reporting(in_notebook() if progress is None else progress) as report:
            self._processor = load(
                model,
                config,
                revision=revision,
                chat_template=chat_template,
                overrides=overrides,
                resources=resources,
                progress=report,
            )
        self._name = model.name if isinstance(model, LocalModel) else os.fspath(model)
        self._engine, self._calls = self._processor.engine, BatchCalls(self._processor)

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self._processor.tokenizer

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's GGUF keys, with any overrides."""
        return self._engine.runner.model.metadata

    @property
    def chat_template(self) -> str | None:
        """The source of its chat template, if it has one."""
        return next((template.source for template in self._processor.templates), None)

    @property
    def embedding_prompts(self) -> Mapping[str, str]:
        """The prompts that `embed` can put before its texts, by name. They come from sentence-transformers."""
        return self._calls.embedding_prompts.texts

    @property
    def preset(self) -> Preset:
        """The defaults from its Modelfile or from Ollama's store. Any other model's are empty."""
        return self._processor.preset

    @property
    def context_length(self) -> int:
        """The most tokens in one sequence."""
        return self._engine.runner.kv.context_length

    @property
    def max_sequences(self) -> int:
        """The most sequences and requests that hold a KV cache at once."""
        return self._engine.runner.kv.max_sequences

    @property
    def batch_tokens(self) -> int:
        """The most tokens in one step."""
        return self._engine.runner.batch_tokens

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether its prompts go to an encoder, as T5's do."""
        return self._engine.runner.model.start_token is not None

    @property
    def can_shift(self) -> bool:
        """Whether its tokens can move to other positions, as `context_shift` and `self_extend` need."""
        try:
            self._engine.runner.require_edit(moves=True, removes=True)
        except UnsupportedError:
            return False
        return True

    @property
    def chat_abilities(self) -> frozenset[str]:
        """The chat features that the template supports, of `"tools"` and `"reasoning"`.

        The first use renders a sample conversation.
        """
        return chat_abilities(list(self._processor.replies.values()))

    @property
    def device(self) -> str:
        """The main device, such as `"cpu"` or `"cuda:0"`: the one that computes the logits."""
        return next(share.device for share in self.placement if share.has_output)

    @property
    def placement(self) -> tuple[DevicePlan, ...]:
        """What each device holds."""
        return self._engine.runner.placement

    @property
    def rank(self) -> int:
        """This process's number among those that share the model. It is 0 without a `split_mode`."""
        return self._engine.group.rank if self._engine.group else 0

    @property
    def ranks_done(self) -> Future[Exception | None] | None:
        """A future that resolves at the ranks' shutdown, to a lost rank's error or None. It needs a `split_mode`."""
        return self._engine.group.verdict if self._engine.group else None

    @property
    def abilities(self) -> frozenset[str]:
        """The tasks that the model supports, of `"generate"`, `"embed"` and `"rerank"`."""
        return abilities(self._engine.runner.tasks)

    @property
    def has_draft(self) -> bool:
        """Whether it was loaded with anything to draft with."""
        return self._engine.has_drafter

    @property
    def reads_images(self) -> bool:
        """Whether the model has a vision projector. This neither downloads nor loads it."""
        return self._processor.images.has_projector

    @property
    def activity(self) -> Activity:
        """What it is doing now. This never waits for a step."""
        return self._engine.activity

    @property
    def failure(self) -> Exception | None:
        """The error after which the model refuses all work, such as a fatal one on its GPU or a lost rank, or None."""
        return self._engine.loop.failure

    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Completion:
        """Continue a string (special tokens parsed, BOS added if the model asks), ids, a `Chat` or an `Infill`."""
        return completion(*self._engine.run([self._processor.generation(prompt, checked_params(params))]))

    async def agenerate(self, prompt: Prompt, params: SamplingParams | None = None) -> Completion:
        """Await what `generate` returns. Cancelling the task cancels the request."""
        import asyncio  # which a program without an event loop need not wait for

        prepare = partial(self._processor.generation, prompt, params := checked_params(params))
        # Compiling a constraint, rendering a chat, or tokenizing a long text would hold up the event loop.
        is_slow = params.json_schema or params.grammar or params.regex or isinstance(prompt, Chat)
        is_slow = is_slow or (isinstance(prompt, str) and len(prompt) > 4096)
        async with aclosing(self._engine.astream(await asyncio.to_thread(prepare) if is_slow else prepare())) as chunks:
            return completion(await anext(chunks))

    @overload
    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        return_exceptions: Literal[False] = False,
        progress: Progress | bool | None = None,
    ) -> list[Completion]: ...

    @overload
    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        return_exceptions: bool,
        progress: Progress | bool | None = None,
    ) -> list[Completion | Exception]: ...

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        return_exceptions: bool = False,
        progress: Progress | bool | None = None,
    ) -> list[Any]:
        """Continue many prompts together, with one `params` for all or one each. All are checked before any runs.

        The first failure cancels the others, unless `return_exceptions` puts each error in its request's place.
        `progress` is True for a bar, or is called as `progress(stage, done, total)`, and cancels by returning False.
        Whatever is raised once they run, Ctrl-C included, has `partial_results`: each one's result so far, or None.
        """
        return self._run(self._calls.generations(prompts, params, return_exceptions), progress)

    @overload
    async def agenerate_batch(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        return_exceptions: Literal[False] = False,
        progress: Progress | bool | None = None,
    ) -> list[Completion]: ...

    @overload
    async def agenerate_batch(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        return_exceptions: bool,
        progress: Progress | bool | None = None,
    ) -> list[Completion | Exception]: ...

    async def agenerate_batch(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        return_exceptions: bool = False,
        progress: Progress | bool | None = None,
    ) -> list[Any]:
        """Await what `generate_batch` returns. Cancelling the task cancels them all."""
        return await self._arun(partial(self._calls.generations, prompts, params, return_exceptions), progress)

    def generate_as_completed(
        self, prompts: Iterable[Prompt], params: Params = None
    ) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Yield each prompt's index with its completion or its error, as they finish. Closing this cancels the rest.

        `prompts` and `params` may be endless, since they are read at most twice `max_sequences` ahead of the results.
        """
        return self._calls.as_completed(prompts, params)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Chunk, None, None]:
        """Yield a completion piece by piece. A bad request raises here and now. Closing the stream cancels it."""
        return self._engine.stream(self._processor.generation(prompt, checked_params(params), is_streamed=True))

    def astream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncGenerator[Chunk, None]:
        """Yield what `stream` does, for `async for`.

        A chat with the model's first image is checked only once it is iterated, since a thread loads the projector.
        """
        prepare = partial(self._processor.generation, prompt, checked_params(params), is_streamed=True)
        if isinstance(prompt, Chat) and prompt.images and not self._engine.projector:
            return self._astream_from_thread(prepare)
        return self._engine.astream(prepare())

    def score(self, prompt: Prompt, *, adapters: Sequence[Adapter] = ()) -> np.ndarray:
        """Return float32 `[tokens - 1]`: the log-probability of each token after the first."""
        return self._run(self._calls.scorings([prompt], 0, adapters))[0].logprobs

    def logprobs(
        self, prompts: Iterable[Prompt], *, alternatives: int = 0, adapters: Sequence[Adapter] = ()
    ) -> list[list[TokenLogprob]]:
        """Score many prompts. Each token after the first gets a record, with the likeliest tokens in its place."""
        return self._run(self._calls.recorded_scorings(prompts, alternatives, adapters))

    async def alogprobs(
        self, prompts: Iterable[Prompt], *, alternatives: int = 0, adapters: Sequence[Adapter] = ()
    ) -> list[list[TokenLogprob]]:
        """Await what `logprobs` returns. Cancelling the task cancels the work."""
        return await self._arun(partial(self._calls.recorded_scorings, prompts, alternatives, adapters))

    def embed(
        self,
        texts: Iterable[str | Iterable[int]],
        *,
        normalize: bool = True,
        pooling: str | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
        adapters: Sequence[Adapter] = (),
        progress: Progress | bool | None = None,
    ) -> np.ndarray:
        """Return float32 `[len(texts), size]`.

        Args:
            texts: Strings or ids, as for `generate`.
            normalize: Scale each row to length 1.
            pooling: `"mean"`, `"cls"` (the first token), `"last"`, or `"none"`, which gives a row for each token, text
                after text. By default the file's, or else the mean for an encoder and the last token for a decoder.
            prompt_name: One of `embedding_prompts`, to put before each string. By default the model's own default, if
                it has one. `""` means none.
            prompt: Any text to put there instead.
            truncate: Cut a text that is longer than the context, keeping its closing token. Otherwise that is an error.
            adapters: From `load_adapter`.
            progress: True for a bar, or a callback, as for `generate_batch`.
        """
        return self._run(
            self._calls.embeddings(texts, normalize, pooling, adapters, truncate, prompt_name, prompt), progress
        )

    async def aembed(
        self,
        texts: Iterable[str | Iterable[int]],
        *,
        normalize: bool = True,
        pooling: str | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
        adapters: Sequence[Adapter] = (),
        progress: Progress | bool | None = None,
    ) -> np.ndarray:
        """Await what `embed` returns. Cancelling the task cancels the work."""
        return await self._arun(
            partial(self._calls.embeddings, texts, normalize, pooling, adapters, truncate, prompt_name, prompt),
            progress,
        )

    @overload
    def hidden_states(
        self,
        prompts: Iterable[Prompt],
        *,
        layers: Iterable[int],
        pooling: Literal["none"] | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> list[np.ndarray]: ...

    @overload
    def hidden_states(
        self,
        prompts: Iterable[Prompt],
        *,
        layers: Iterable[int],
        pooling: Literal["mean", "cls", "last"],
        adapters: Sequence[Adapter] = (),
    ) -> np.ndarray: ...

    def hidden_states(
        self,
        prompts: Iterable[Prompt],
        *,
        layers: Iterable[int],
        pooling: str | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> list[np.ndarray] | np.ndarray:
        """Return the residual stream after some blocks: for each prompt, float32 `[len(layers), tokens, width]`.

        Args:
            prompts: As for `generate`. An encoder-decoder gives its encoder's states.
            layers: Blocks, counted from 0, or from the end if negative. The model's final norm is not applied.
            pooling: `"mean"`, `"cls"` (the first token) or `"last"` gives one array, `[prompts, len(layers), width]`.
            adapters: From `load_adapter` or `control_vector`.
        """
        result: list[np.ndarray] | np.ndarray = self._run(self._calls.hidden_states(prompts, layers, pooling, adapters))
        return result

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        adapters: Sequence[Adapter] = (),
        progress: Progress | bool | None = None,
    ) -> np.ndarray:
        """Return a reranker's float32 score for each document, in their order. The higher, the more relevant.

        A pair that is longer than the context is an error. With `truncate`, the longer text is cut, and then both.
        """
        return self._run(self._calls.rankings(query, documents, adapters, truncate), progress)

    async def arerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        adapters: Sequence[Adapter] = (),
        progress: Progress | bool | None = None,
    ) -> np.ndarray:
        """Await what `rerank` returns. Cancelling the task cancels the work."""
        return await self._arun(partial(self._calls.rankings, query, documents, adapters, truncate), progress)

    def render(self, chat: Chat) -> str:
        """Return the text of a chat's prompt, to look at. As a prompt, it would let messages hold control tokens."""
        if not isinstance(chat, Chat):
            raise TypeError(f"chat must be a Chat, not {type(chat).__name__}")
        return self._processor.shown(chat)

    def tokenize(self, prompt: Prompt, *, bounded: bool = False) -> list[int]:
        """Return the ids that `generate` would run. With `bounded`, a text far beyond the context is refused early.

        An image's tokens are negative. They work in a prompt for this model, but are no ids to decode or to store.
        """
        return list(self.prepare(prompt, bounded=bounded))

    def prepare_embedding(self, prompt_name: str | None) -> EmbeddingPrompt:
        """Return what makes ids for `embed` with a prompt. This is for the server and commands, and is not stable."""
        return self._calls.embedding_prompts.choose(prompt_name)

    def prepare(self, prompt: Prompt | ImageText, *, bounded: bool = False) -> list[int]:
        """Return `tokenize`'s ids in a list that remembers its chat. This is for the server, and is not stable."""
        return self._processor.prepared(prompt, must_fit=flag("bounded", bounded))

    def identity(self, adapters: Sequence[Adapter] = ()) -> dict[str, str]:
        """Return a hash of each part that its results depend on. This is for commands, and is not stable."""
        return self._processor.identity(checked_adapters("adapters", adapters))

    def load_adapter(self, path: AdapterSource, *, scale: float = 1.0, config: Any = None) -> Adapter:
        """Load a LoRA or a control vector. It changes only the requests that name it in their `adapters`.

        Args:
            path: A GGUF file, a folder that PEFT has saved, the hub name of either, or a dict of arrays under PEFT's
                names, as `get_peft_model_state_dict` gives it. The arrays are copied.
            scale: What multiplies its change.
            config: For arrays, their `LoraConfig` or a dict like it. Without one, `scale` must include `alpha / r`.
        """
        return load_adapter(self._processor, path, required_float("scale", scale), config)

    def control_vector(self, directions: Mapping[int, Any], *, scale: float = 1.0) -> Adapter:
        """Make an adapter that adds a vector to the output of some blocks, which count as in `hidden_states`."""
        model, adapter = self._engine.runner.model, Adapter("arrays", required_float("scale", scale))
        file = control_vector(directions, max(model.layers, model.encoder_layers), model.streams * model.hidden_size)
        return self._processor.add_adapter(adapter, file)

    def sequence(
        self, *, state: str | os.PathLike[str] | None = None, adapters: Sequence[Adapter] = ()
    ) -> TokenSequence:
        """Open a sequence under manual control: an empty one, or the one that was saved in a state file."""
        origin = None if state is None else user_path(state)
        return TokenSequence(self._processor, checked_adapters("adapters", adapters), origin)

    def follow(self) -> None:
        """Work for rank 0 until it closes the model. This is for the other ranks, and raises if a rank is lost."""
        if not (group := self._engine.group) or not group.rank:
            raise RuntimeError("follow is for the ranks other than 0 of a model with a split_mode")
        try:
            failure = group.verdict.result()
        finally:
            self.close()
        if failure:
            raise failure

    def instruments(self) -> Instruments:
        """Return the means by which `gpullm bench` measures the engine. They are not a stable interface."""
        return Instruments(self._processor)

    def close(self) -> None:
        """Free the weights, the cache and the threads. A step that is running finishes, and then its requests fail.

        This waits until the `prompt_cache` has all that was computed.
        """
        self._engine.close()
        for template in self._processor.templates:
            template.close()

    def __repr__(self) -> str:
        architecture = self._engine.runner.model.architecture
        if self._engine.loop.is_closed:
            return short_repr(self, model=self._name, architecture=architecture, closed=True)
        return short_repr(
            self, model=self._name, architecture=architecture, device=self.device, context_length=self.context_length
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: CheckedCall[Result], progress: Progress | bool | None = None) -> Result:
        with call.watched(progress) as keywords:
            return call.finish(self._engine.run(call.requests, **keywords))

    async def _astream_from_thread(self, prepare: Callable[[], Request]) -> AsyncGenerator[Chunk, None]:
        import asyncio  # which a program without an event loop need not wait for

        async with aclosing(self._engine.astream(await asyncio.to_thread(prepare))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _arun(
        self, prepare: Callable[[], CheckedCall[Result]], progress: Progress | bool | None = None
    ) -> Result:
        """Await a call. A thread tokenizes, compiles and builds the result, which would stall the event loop."""
        import asyncio  # which a program without an event loop need not wait for

        call = await asyncio.to_thread(prepare)
        with call.watched(progress) as keywords:
            return await asyncio.to_thread(call.finish, await self._engine.arun(call.requests, **keywords))
