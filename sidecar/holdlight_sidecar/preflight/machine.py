"""What the sidecar needs of this machine: disk, memory, and a GPU of its own."""

import math
import os
import resource
import shutil
import sys
from collections.abc import Sequence

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.engines.placement import gpus_in_both, unused_gpu_advice
from holdlight_sidecar.preflight.finding import Finding
from holdlight_sidecar.preflight.read_checks import Trial
from holdlight_sidecar.settings import Settings

GB = 1e9
# The last good one, the one being read and the one waiting, which no --keep-gb lets go.
UNAVOIDABLE_CHECKPOINTS = 3
LOG_RESERVE = 0.1 * GB


def check_disk(start: StartingModel, trials: Sequence[Trial], settings: Settings) -> Finding:
    data = settings.data.expanduser().absolute()
    existing = next(folder for folder in (data, *data.parents) if os.path.exists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Finding("disk", "failed", f"{data} cannot be written.", "Give --data a folder you can write.")
    free = shutil.disk_usage(existing).free
    size = sum(tensor.end - tensor.start for tensor in start.tensors.values())
    in_float32 = 4 * sum(math.prod(tensor.shape) for tensor in start.tensors.values())
    needed = UNAVOIDABLE_CHECKPOINTS * size + LOG_RESERVE
    summary = f"{_size(free)} is free for {data}."
    if size:
        summary += f" A full checkpoint takes {_size(size)}"
        summary += f" ({_size(in_float32)} in float32)" * (in_float32 > size)
        summary += f". A run needs room for {UNAVOIDABLE_CHECKPOINTS}, and older good ones are kept"
        summary += f" up to --keep-gb {settings.keep_gb:g}."
    if trials:
        text = sum(
            len(f"{each.reasoning or ''}{each.completion or ''}".encode()) * trial.all_cases / trial.cases
            for trial in trials
            for each in trial.samples
        )
        summary += f" A read logs about {_size(text)} of text."
    figures = {"free_bytes": free, "checkpoint_bytes": size, "needed_bytes": round(needed)}
    if free < needed:
        cure = f"Free {_size(needed - free)}, or give --data a larger disk. LoRA adapters need far less."
        return Finding("disk", "failed", summary, cure, figures, estimate=True)
    if free < min(settings.keep_gb * GB, 10 * in_float32):
        cure = f"Lower --keep-gb to under {free / GB:.0f}, so that kept checkpoints cannot fill the disk."
        return Finding("disk", "warning", summary, cure, figures, estimate=True)
    return Finding("disk", "ok", summary, figures=figures, estimate=True)


def check_memory(settings: Settings) -> Finding:
    """Once the engine has stopped, when the system tells a child's peak."""
    if settings.endpoint or settings.ray:
        return Finding("memory", "skipped", "The engine is not a process of the sidecar's own.")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    summary = f"The engine's process peaked at {_size(peak)} of this machine's {_size(total)}."
    if settings.gpu:
        share = f"{settings.gpu_memory_share:.0%}" if settings.gpu_memory_share else "all"
        summary += f" Set aside {share} of the memory of GPU {settings.gpu} too."
    figures = {"engine_bytes": peak, "machine_bytes": total}
    if peak > total / 2:
        cure = "Too little may be left for a trainer here: use --dtype bfloat16, --gpu or another machine."
        return Finding("memory", "warning", summary, cure, figures)
    return Finding("memory", "ok", summary, figures=figures)


def check_gpus(settings: Settings, trainer_gpus: str | None) -> Finding:
    """`trainer_gpus` is as CUDA_VISIBLE_DEVICES has it: None for all of them."""
    if settings.ray:
        return Finding(
            "gpu", "skipped", "Ray chooses the engine's GPUs, and knows only of trainers that it runs."
        )
    if advice := unused_gpu_advice(settings):
        return Finding("gpu", "warning", "The engine takes no GPU of this machine.", advice)
    if not settings.gpu:
        return Finding("gpu", "ok", "The engine takes no GPU of this machine.")
    if trainer_gpus is None:
        summary = f"A trainer sees every GPU unless it is told otherwise, the engine's ({settings.gpu}) too."
        cure = "Start the trainer with CUDA_VISIBLE_DEVICES set to the others, and give --trainer-gpus."
        return Finding("gpu", "warning", summary, cure)
    if shared := gpus_in_both(settings.gpu, trainer_gpus):
        summary = f"The engine would share GPU {','.join(shared)} with the trainer."
        cure = (
            "Give --gpu one that the trainer does not use. Sharing slows both and can run the trainer out of"
            " memory; if you must, keep --gpu-memory-share within what the trainer leaves at its peak."
        )
        return Finding("gpu", "warning", summary, cure, {"shared": shared})
    return Finding(
        "gpu", "ok", f"The engine has GPU {settings.gpu}, and the trainer {trainer_gpus or 'none'}."
    )


def _size(count: float) -> str:
    unit, name = next((each for each in [(GB, "GB"), (1e6, "MB")] if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
