"""What a sweep runs: each seed's command and environment."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePath

from holdlight.sweep import SEED_VARIABLE, SWEEP_VARIABLE
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.operating import MAX_SEEDS
from holdlight_sidecar.settings import KEYS

_SECRET_NAME = re.compile(r"(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET|PASSWORD|WEBHOOK)(?:_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 8
_SOURCE_SUFFIXES = (".py", ".sh", ".toml", ".yaml", ".yml")


@dataclass(frozen=True)
class Plan:
    """A plan is the seeds to run, and the command and the variables that each one gets."""

    name: str
    seeds: Sequence[int]
    command: Sequence[str]
    jobs: int
    inherited: Mapping[str, str]
    values: Mapping[str, str] = field(default_factory=dict)
    """Variables to set."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Variables to set, each from the inherited one that it names."""
    gpus: Sequence[str] = ()
    """For each job."""

    def require_runnable(self) -> None:
        for name in self.values.keys() & {SEED_VARIABLE, SWEEP_VARIABLE}:
            raise InputError(f"--env {name}: the sweep sets that itself, from --seeds and --name")
        for name, value in self.values.items():
            if _is_secret(name, value):
                raise InputError(
                    f"--env {name}: `ps` shows a command line to everyone; export each secret, and give"
                    f" --env-from '{name}=KEY_{{seed}}'"
                )
        for variable in sorted(self._sources()):
            if not self.inherited.get(variable):
                raise InputError(f"--env-from: {variable} is not set; export it first")
        program = self.arguments(self.seeds[0], 0)[0]
        if not shutil.which(program, path=self.environment(self.seeds[0], 0).get("PATH")):
            cure = "put `python` before a script, or `sh -c` before a shell command"
            raise InputError(f"{program}: not a program that can be run; {cure}")

    def arguments(self, seed: int, job: int) -> list[str]:
        return [_filled(word, seed, job) for word in self.command]

    def environment(self, seed: int, job: int) -> dict[str, str]:
        defaults = {"PYTHONUNBUFFERED": "1"}
        if self.jobs > 1 and not self.gpus:
            # Trainers that each take every core slow one another many times over.
            defaults["OMP_NUM_THREADS"] = str(max(1, _cores() // self.jobs))
        # A trainer gets neither another seed's keys nor the sidecar's.
        withheld = self._sources() | {"HOLDLIGHT_OPERATOR_TOKEN", *KEYS}
        inherited = {name: value for name, value in self.inherited.items() if name not in withheld}
        # From a shared cache, DSPy would hand one seed another's proposals.
        cache = os.path.expanduser(self.inherited.get("DSPY_CACHEDIR") or "~/.dspy_cache")
        own = {SEED_VARIABLE: str(seed), SWEEP_VARIABLE: self.name, "DSPY_CACHEDIR": f"{cache}/seed-{seed}"}
        if self.gpus:
            own |= {"CUDA_VISIBLE_DEVICES": self.gpus[job], "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        own |= {name: _filled(value, seed, job) for name, value in self.values.items()}
        own |= {name: self.inherited[_filled(source, seed, job)] for name, source in self.copies.items()}
        return defaults | inherited | own

    def secrets(self) -> set[str]:
        copied = {self.inherited[variable] for variable in self._sources()}
        named = {value for name, value in self.inherited.items() if _is_secret(name, value)}
        return {value for value in copied | named if len(value) >= _SHORTEST_SECRET}

    def digest(self) -> str:
        """Of the command, the scripts and settings files that it names, and the variables set for it."""
        named = (Path(word.rpartition("=")[2]) for word in self.command if word.endswith(_SOURCE_SUFFIXES))
        files = [hashlib.sha256(file.read_bytes()).hexdigest() for file in named if _readable(file)]
        return hashlib.sha256(
            json.dumps([self.command, files, sorted(self.values.items())]).encode()
        ).hexdigest()

    def _sources(self) -> set[str]:
        places = [(seed, job) for seed in self.seeds for job in range(self.jobs)] if self.copies else []
        return {_filled(source, seed, job) for source in self.copies.values() for seed, job in places}


def parse_seeds(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,18}", word) for word in words):
        raise InputError(f"--seeds {text}: give whole numbers from 0 up, as in 7,13,29")
    seeds = list(map(int, words))
    if len(set(seeds)) < len(seeds):
        raise InputError(f"--seeds {text}: a seed is given twice, and would only repeat its run")
    if len(seeds) > MAX_SEEDS:
        raise InputError(f"--seeds: a sweep takes at most {MAX_SEEDS:,}")
    return seeds


def parse_pairs(flag: str, pairs: Sequence[str]) -> dict[str, str]:
    """The message quotes no value, which may be a secret."""
    if not all(re.match(r"[A-Za-z_]\w*=", pair) for pair in pairs):
        raise InputError(f"{flag} takes NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def share_gpus(text: str, each: int) -> list[str]:
    gpus = text.split(",")
    if not all(re.fullmatch(r"[\w-]+", gpu) for gpu in gpus):
        raise InputError(f"--trainer-gpus {text}: give GPUs as nvidia-smi numbers them, as in 0,1,2")
    if each < 1 or len(gpus) % each:
        raise InputError(f"--gpus-per-seed {each}: {len(gpus)} GPUs do not divide into groups of that size")
    return [",".join(gpus[start : start + each]) for start in range(0, len(gpus), each)]


def default_name(command: Sequence[str]) -> str:
    """After the script or module that the command runs, else after the program."""
    modules = [word for before, word in pairwise(command) if before == "-m"]
    scripts = [PurePath(word).stem for word in command[:2] if word.endswith((".py", ".sh"))]
    launched = [PurePath(word).stem for word in command if word.endswith(".py") and "=" not in word]
    return re.sub(r"[^\w.-]+", "-", [*scripts, *launched, *modules, PurePath(command[0]).name][0]).lstrip(
        ".-"
    )


def _filled(text: str, seed: int, job: int) -> str:
    """Other braces are the command's own."""
    return text.replace("{seed}", str(seed)).replace("{job}", str(job))


def _is_secret(name: str, value: str) -> bool:
    is_path = value.startswith(("/", "./", "~/")) and os.path.exists(os.path.dirname(value))
    return bool(_SECRET_NAME.search(name)) and len(value) >= _SHORTEST_SECRET and not is_path


def _readable(file: Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
