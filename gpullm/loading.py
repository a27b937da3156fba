"""Loading: from a model's name and options to a running engine, and the input processor in front of it."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpullm.backends import Devices, SharedResources, WrongKernelError
from gpullm.backends.cores import usable_cores
from gpullm.chat import ChatTemplate, stored_templates
from gpullm.config import EngineConfig
from gpullm.conversion.adapters import AdapterSource, find_adapter, locate_adapter, naming_errors, open_adapter
from gpullm.engine.batch import USUAL_BATCH_TOKENS
from gpullm.engine.distributed import rank_runner
from gpullm.engine.engine import Engine
from gpullm.engine.image_prompts import ImagePrompts, opened_projector
from gpullm.engine.loop import await_dropped_engines
from gpullm.engine.model_runner import ModelRunner
from gpullm.engine.mtp import HeadDrafter, add_head
from gpullm.engine.offloading import Offloader, open_prompt_cache
from gpullm.engine.processor import InputProcessor
from gpullm.engine.speculative import Drafter, DraftModel, PromptLookup, check_draft
from gpullm.engine.tuner import WrongTuningError
from gpullm.engine.vision_runner import vision_bytes
from gpullm.errors import ModelError, UnsupportedError
from gpullm.files import ModelFile, weights_digest
from gpullm.files.mmproj_choice import text_only_reason
from gpullm.models import Adapter, Model, load_model
from gpullm.preset import PARAMETER_TYPES
from gpullm.progress import Progress
from gpullm.ranks import joining, read_launch
from gpullm.sampling import SamplerFactory
from gpullm.store import LocalModel, mmproj_finder, named_mmproj, resolve
from gpullm.tokenizers import Tokenizer

logger = logging.getLogger(__name__)


def load(
    name: str | os.PathLike[str] | LocalModel,
    config: EngineConfig,
    *,
    revision: str | None,
    chat_template: str | None,
    overrides: Mapping[str, Any],
    resources: SharedResources | None,
    progress: Progress,
) -> InputProcessor:
    """Load a model with options that `LLM` has checked. If this fails, all that it has taken is freed."""
    started, own_gpu = time.perf_counter(), None
    if launch := read_launch() if config.split_mode else None:
        own_gpu = launch.local_rank
        config = replace(config, device=launch.own_device(config.device), threads=config.threads or launch.own_cores)
    await_dropped_engines()
    disk = open_prompt_cache(config)

    with ExitStack() as projector_file:
        with joining(launch, config.split_mode) as group, ExitStack() as on_failure:
            # The device comes first, so that nobody waits for a download to hear that it cannot be used.
            devices = _open_devices(config, own_gpu, resources)
            on_failure.callback(devices.close)
            config.check_devices(devices, group.size if group else 1)
            with group.one_first_on_each_machine() if group else nullcontext():
                local = resolve(name, progress, revision)
            is_leader = not (group and group.rank)  # rank 0 has all of the drafter and the projector
            with closing(ModelFile(local.path, overrides, is_mapped=config.mmap)) as file, ExitStack() as draft_file:
                model = load_model(file)
                if config.draft not in (None, "auto") and not model.is_causal:
                    raise UnsupportedError(f"this {model.architecture} is an encoder, which has no use for a draft")
                tokenizer = Tokenizer(model.metadata)
                samplers = SamplerFactory(model.metadata, tokenizer, local.preset.sampler_defaults())
                config = local.preset.under_config(config, model)
                sources = (
                    [chat_template] if chat_template else local.preset.chat_templates(stored_templates(model.metadata))
                )
                model.digest = weights_digest(file, progress, config.threads or usable_cores())
                find_projector, projector = _projector_finder(local, config), None
                if config.mmproj and is_leader:
                    if not (fetch := find_projector()):
                        reason = text_only_reason(model.metadata) or "no vision projector was found; name one as mmproj"
                        raise ModelError(f"{local.name} cannot read images: {reason}")
                    projector = projector_file.enter_context(
                        opened_projector(fetch(progress), model, tokenizer, config, progress)
                    )
                    model.vision_bytes = vision_bytes(
                        projector, devices.chosen[0], config.batch_tokens or USUAL_BATCH_TOKENS
                    )
                draft = None
                if config.drafter not in (None, "lookup") and is_leader:
                    path = resolve(config.drafter or "", progress).path
                    draft = draft_file.enter_context(closing(ModelFile(path, is_mapped=config.mmap)))
                config = add_head(model, draft, devices, config)
                make_runner = partial(rank_runner, group) if group else _runner_on_fit_devices
                runner = make_runner(model, devices, config, progress)
                on_failure.callback(runner.close)
                drafter, draft_runners = _drafter(runner, draft, devices, config, progress) if is_leader else (None, [])
            offloader = Offloader(runner, devices, config, disk)
            engine = Engine([runner, *draft_runners], drafter, offloader, devices, progress, group)
            on_failure.pop_all()

        try:
            if projector:
                engine.load_projector(projector, locks=config.mlock)
            templates = [ChatTemplate(source, tokenizer) for source in sources]
            images, seconds = (
                ImagePrompts(engine, tokenizer, config, progress, find_projector),
                time.perf_counter() - started,
            )
            processor = InputProcessor(engine, tokenizer, samplers, templates, local.preset, images, seconds)
            if is_leader:
                processor.preset_adapters = [load_adapter(processor, one, 1.0) for one in local.preset.adapters]
        except BaseException:
            engine.close()
            raise
    _warn_of_unused(local, file)
    return processor


def load_adapter(processor: InputProcessor, source: AdapterSource, scale: float, config: Any = None) -> Adapter:
    """Load an adapter from anything that `LLM.load_adapter` takes."""
    (engine := processor.engine).require_usable()
    if isinstance(source, Mapping):
        return processor.add_adapter(Adapter("arrays", scale), open_adapter(source, config, engine.runner.model.file))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an adapter is a path, a name on the hub or a dict of arrays, not {type(source).__name__}")
    path = locate_adapter(source, engine.progress)
    name = found if isinstance(found := find_adapter(source), str) else path.absolute().name
    file = open_adapter(path, config, engine.runner.model.file)
    with naming_errors(path):
        return processor.add_adapter(Adapter(name, scale, path), file)


def _open_devices(config: EngineConfig, own_gpu: int | None, resources: SharedResources | None) -> Devices:
    return Devices(
        config.device,
        threads=config.threads,
        prefill_threads=config.prefill_threads,
        numa=config.numa,
        deterministic=config.deterministic,
        own_gpu=own_gpu,
        resources=resources,
    )


def _drafter(
    runner: ModelRunner, draft: ModelFile | None, devices: Devices, config: EngineConfig, progress: Progress
) -> tuple[Drafter | None, list[ModelRunner]]:
    """Return the drafter that the config asks for, and the runner of its model if it has one."""
    if (model := runner.model).head:
        return HeadDrafter(runner, is_forced=config.draft == "mtp"), []
    if not draft:
        return PromptLookup() if config.drafter else None, []
    check_draft(model, smaller := load_model(draft))
    own_runner = ModelRunner(smaller, devices, config.for_draft_model(), progress)
    return DraftModel(own_runner, model.vocabulary), [own_runner]


def _warn_of_unused(local: LocalModel, file: ModelFile) -> None:
    if unused := local.preset.parameters.keys() - PARAMETER_TYPES.keys():
        logger.warning("%s sets parameters that have no effect here: %s", local.name, ", ".join(sorted(unused)))
    for key in file.new_keys - file.metadata.consulted:
        logger.warning("the override of %s has no effect: the file has no such key, and gpullm reads none", key)


def _projector_finder(local: LocalModel, config: EngineConfig) -> Callable[[], Callable[[Progress], Path] | None]:
    """Return the function that finds a model's projector, and gives the function that fetches its file."""
    name = config.mmproj
    if name is False:
        return lambda: None
    find = mmproj_finder(local) if name is None or name is True else partial(named_mmproj, name)
    return lambda: found.fetch if (found := find()) else None


def _runner_on_fit_devices(model: Model, devices: Devices, config: EngineConfig, progress: Progress) -> ModelRunner:
    """Load a model. A GPU that fails its self-check is left out if "auto" chose it, and is otherwise an error."""
    while True:
        try:
            return ModelRunner(model, devices, config, progress)
        except WrongTuningError as error:
            logger.warning("%s", error)
        except WrongKernelError as error:
            if not devices.is_automatic or config.tensor_split:
                raise
            logger.warning("leaving out %s: %s", error.device, error)
            devices.leave_out(error.device)
