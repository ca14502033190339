"""Which engine runs, and on which hardware. It takes no GPU that the operator has not named."""

import os
import subprocess
from importlib import metadata, util

from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.errors import InputError

# An idle GPU shows a few hundred MiB in use; any process on it takes more.
IDLE_GPU_MIB = 400
_GET_VLLM = "install vLLM for faster reads: `pip install vllm` for a GPU, or its CPU wheel from docs.vllm.ai"
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_OVERRIDABLE = {
    # The engine is a child process already.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Pinned or spinning threads would starve a trainer on the same cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "passive",
}


def choose_engine(settings: EngineSettings) -> tuple[str, str]:
    """The engine's name, and advice if it is not vLLM."""
    if not all(map(util.find_spec, ("torch", "transformers"))):
        raise InputError("--model needs an engine: install Holdlight with its [engine] or [vllm] extra")
    if not util.find_spec("vllm"):
        obstacle = _GET_VLLM
    elif (cpu_build := "cpu" in metadata.version("vllm")) == bool(settings.gpu):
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
    return defaults | devices | _QUIET | _ON_LOOPBACK


def require_idle_gpus(settings: EngineSettings) -> None:
    if not settings.gpu or settings.gpu_memory_share or "gpu_memory_utilization" in settings.vllm_option:
        return
    command = [
        "nvidia-smi",
        f"--id={settings.gpu}",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
    ]
    try:
        used = max(map(int, subprocess.check_output(command, text=True, timeout=60).split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        problem = "nvidia-smi cannot say whether it is free"
    else:
        if used <= IDLE_GPU_MIB:
            return
        problem = f"{used:,} MiB of it is in use"
    raise InputError(f"--gpu {settings.gpu}: {problem}; name a free GPU, or share it with --gpu-memory-share")
