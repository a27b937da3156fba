"""The `gpullm tune` command, which times kernels on this machine's cards for longer than a load does."""

from contextlib import closing
from typing import Annotated

import typer
from typer import Option

from gpullm.backends import Devices, is_gpu
from gpullm.backends.discovery import simulated_gpus
from gpullm.cli import options
from gpullm.cli.progress import ProgressDisplay
from gpullm.config import EngineConfig
from gpullm.engine.footprint import Footprint
from gpullm.engine.tuner import Findings, Tuner
from gpullm.errors import DeviceError
from gpullm.files import ModelFile
from gpullm.models import load_model
from gpullm.store import resolve

_MAX_MINUTES = 24 * 60


@options.with_option_groups
def tune(
    model: options.ModelOptions,
    device: Annotated[
        str, Option("-dev", "--device", metavar="NAME", help="Tune cuda or cuda:N. Cards of one kind share the result.")
    ] = "cuda",
    cache_type: options.CacheType = "f16",
    key_cache_type: options.KeyCacheType = None,
    value_cache_type: options.ValueCacheType = None,
    minutes: Annotated[float, Option("--minutes", help="Stop after about this long.")] = 5,
    reset: Annotated[
        bool, Option("--reset", help="Start from the shipped settings, not from the last result.")
    ] = False,
) -> None:
    """Find the quickest kernels for a model on this GPU.

    The first load of a model does this for 20 seconds. This goes on from there, and later loads use what it finds.
    Each gain is saved at once, so Ctrl-C loses nothing. The GPU should be otherwise idle.
    """
    if not 0 < minutes <= _MAX_MINUTES:
        raise typer.BadParameter(f"--minutes must be above 0 and at most {_MAX_MINUTES}, not {minutes}")
    name, overrides = model.name(), model.overrides()
    config = EngineConfig(
        kv_cache_type=cache_type or "f16", key_cache_type=key_cache_type, value_cache_type=value_cache_type
    )
    with closing(Devices(device)) as devices, ProgressDisplay(is_animated=False) as progress:
        if not is_gpu(card := devices.chosen[0]) or simulated_gpus():
            raise DeviceError(f"only a real GPU can be tuned, which {card.name} is not")
        with closing(ModelFile(resolve(name, progress).path, overrides)) as file:
            footprint = Footprint(loaded := load_model(file), config, card)
            findings = Tuner(loaded, config).search_longer(card, footprint, 60 * minutes, progress, resumes=not reset)
    _print(findings)


def _print(findings: Findings) -> None:
    print("Speed of the timed blocks, over that with the shipped settings:")
    for workload, speedup in findings.speedups.items():
        print(f"  {speedup:.3f}  {workload}")
    print("\nTuned settings:" if findings.settings else "\nNo settings were quicker than the shipped ones.")
    for kernel, facts, changes in findings.settings:
        print(f"  {kernel} ({facts}): {changes}")
    ending = "Every candidate was tried." if findings.is_complete else "Time ran out; more --minutes would try more."
    print(f"\n{ending} The result is in {findings.path}")
