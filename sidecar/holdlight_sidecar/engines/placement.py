"""Which engine runs, and on which hardware. It takes no GPU that the operator has not named."""

import os
import subprocess
import time
from dataclasses import dataclass
from importlib import metadata, util

from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.errors import InputError

# An idle GPU shows a few hundred MiB in use; any process on it takes more.
IDLE_GPU_MIB = 400
# How long a GPU may take to give back the memory of an engine that was killed.
RELEASE_SECONDS = 60
# Other releases load and swap weights differently. Run `pytest -m families` on one before it is allowed.
VLLM_RELEASE = "0.32"
_GET_VLLM = f"`pip install 'vllm=={VLLM_RELEASE}.*'` for a GPU, or its CPU wheel from docs.vllm.ai"
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# The engine's process has touched CUDA by then, and a fork of it could not.
_SPAWN_WORKERS = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
_OVERRIDABLE = {
    # The engine is a child process already.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Pinned or spinning threads would starve a trainer on the same cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "passive",
}


@dataclass(frozen=True)
class Gpu:
    """One GPU, as nvidia-smi reports it."""

    number: str
    uuid: str
    used_mib: int | None
    """None where it is not reported, as under MIG."""

    def is_named(self, name: str) -> bool:
        """CUDA takes the start of a UUID for the whole."""
        return name == self.number or (name.startswith("GPU-") and self.uuid.startswith(name))


def choose_engine(settings: EngineSettings) -> tuple[str, str]:
    """The engine's name, and advice if it is not vLLM."""
    if not all(map(util.find_spec, ("torch", "transformers"))):
        raise InputError("--model needs an engine: install Holdlight with its [engine] or [vllm] extra")
    if not util.find_spec("vllm"):
        obstacle = f"install vLLM for faster reads: {_GET_VLLM}"
    elif not (version := metadata.version("vllm")).startswith(f"{VLLM_RELEASE}."):
        obstacle = f"Holdlight is checked on vLLM {VLLM_RELEASE} alone, and this is {version}: {_GET_VLLM}"
    elif (cpu_build := "cpu" in version) == bool(settings.gpu):
        obstacle = (
            "the installed vLLM is a CPU build, so it cannot use --gpu"
            if cpu_build
            else "the installed vLLM needs a GPU: name one with --gpu"
        )
    else:
        obstacle = ""
    if obstacle and (settings.engine == "vllm" or settings.vllm_option):
        raise InputError(f"vLLM cannot run: {obstacle}")
    if not (obstacle or settings.engine == "transformers"):
        return "vllm", ""
    if settings.vllm_option or "," in (settings.gpu or ""):
        raise InputError("the transformers engine takes one --gpu and no --vllm-option; use --engine vllm")
    return "transformers", obstacle


def engine_environment(settings: EngineSettings) -> dict[str, str]:
    defaults = {name: value for name, value in _OVERRIDABLE.items() if name not in os.environ}
    devices = {"CUDA_VISIBLE_DEVICES": settings.gpu or "", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return defaults | devices | _QUIET | _ON_LOOPBACK | _SPAWN_WORKERS


def list_gpus() -> list[Gpu]:
    """This machine's, or none if nvidia-smi does not answer."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.check_output(
            command, text=True, timeout=60, stderr=subprocess.DEVNULL
        ).splitlines()
        rows = [line.replace(" ", "").split(",") for line in lines]
        return [Gpu(number, uuid, int(used) if used.isdigit() else None) for number, uuid, used in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def gpus_in_both(one: str, other: str) -> list[str]:
    """Those of the first list that the second has too, whether each names them by number or by UUID."""
    gpus = list_gpus()

    def uuid(name: str) -> str:
        return next((gpu.uuid for gpu in gpus if gpu.is_named(name)), name)

    others = {uuid(name.strip()) for name in other.split(",")}
    return [name for name in one.split(",") if uuid(name) in others]


def require_allotted(flag: str, names: str) -> None:
    """A scheduler says which GPUs are a job's in CUDA_VISIBLE_DEVICES, and may not hide the others."""
    if (allotted := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return
    if outside := set(names.split(",")) - set(gpus_in_both(names, allotted)):
        raise InputError(
            f"{flag} {names}: GPU {min(outside)} is not in CUDA_VISIBLE_DEVICES={allotted}, so it may be"
            " another job's; name GPUs as that list does, or unset it if the whole machine is yours"
        )


def unused_gpu_advice(settings: EngineSettings) -> str:
    """A sentence, if the engine would run on the CPU of a machine that has GPUs."""
    if settings.gpu or settings.ray or settings.endpoint or not list_gpus():
        return ""
    return "This machine has GPUs, but the engine runs on the CPU, which is far slower. Name one with --gpu."


class GpuClaim:
    """Checks before each start of an engine that its GPUs are free."""

    def __init__(self, settings: EngineSettings) -> None:
        self._names = settings.gpu
        self._is_shared = bool(settings.gpu_memory_share) or "gpu_memory_utilization" in settings.vllm_option
        self._used_before_start: int | None = None

    def require_free(self) -> None:
        if not self._names:
            return
        used = _most_used_mib(self._names)
        if self._used_before_start is not None:
            # The last engine's workers may still be exiting.
            deadline = time.monotonic() + RELEASE_SECONDS
            while (used or 0) > max(self._used_before_start, IDLE_GPU_MIB) and time.monotonic() < deadline:
                time.sleep(0.5)
                used = _most_used_mib(self._names)
        if not self._is_shared and (used is None or used > IDLE_GPU_MIB):
            problem = (
                "nvidia-smi cannot say whether it is free"
                if used is None
                else f"{used:,} MiB of it is in use"
            )
            raise InputError(
                f"--gpu {self._names}: {problem}; name a free GPU, or share it with --gpu-memory-share"
            )
        self._used_before_start = used


def _most_used_mib(names: str) -> int | None:
    gpus = list_gpus()
    used = [next((gpu.used_mib for gpu in gpus if gpu.is_named(name)), None) for name in names.split(",")]
    return None if None in used else max(each or 0 for each in used)
