"""The two kinds of harness. Each is a command to run against an endpoint, and a log to read afterwards."""

import hashlib
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import pyarrow as pa

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.process import Process, last_lines
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.scores.files import read_output
from holdlight_sidecar.scores.harness_logs import HarnessOptions
from holdlight_sidecar.sets.case import Case, Prompt
from holdlight_sidecar.sets.harness import inspect_main
from holdlight_sidecar.sets.options import HarnessSettings

FOLDERS_KEPT = 3
_CHANGED = (
    "the harness's task has changed since the sidecar started; restore it or restart the sidecar,"
    " and seed anything in it that is random"
)
# A word of a command that names such a file is taken for part of the task.
_SOURCE_ENDINGS = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".jsonl", ".csv")
_PLACEHOLDER = re.compile(r"\{(url|model|output|samples)\}")
_INSPECT_DEFAULTS = {
    "fail_on_error": False,
    # Inspect would otherwise ask a failing endpoint again for ever.
    "max_retries": 2,
    "display": "plain",
    "log_realtime": False,
    "ctl_server": False,
}
_ONLY_CHANGE_SPEED = ("max_connections", "max_samples", "max_sandboxes", "max_subprocesses")

# Time for a harness to remove its containers before it is killed.
CLEANUP_SECONDS = 20
_POLL_SECONDS = 0.5
# Where programs and caches are. Anything else may be a credential, and is passed only if it is named.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|TMPDIR|PYTHONPATH|VIRTUAL_ENV|LD_LIBRARY_PATH"
    r"|XDG_(CACHE_HOME|CONFIG_HOME|DATA_HOME|RUNTIME_DIR)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|HF_(HOME|ENDPOINT|(HUB|DATASETS)_(CACHE|OFFLINE))|NLTK_DATA|TIKTOKEN_CACHE_DIR|DOCKER_(HOST|CONTEXT)"
    r"|(?i:(https?|no)_proxy)"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/]*@")
_NO_REPORTING = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "disabled",
    # Inspect would load the nearest .env file, which may hold the sidecar's keys.
    "PYTHON_DOTENV_DISABLED": "1",
}


@dataclass(frozen=True)
class HarnessRequest:
    """One read that is asked of a harness."""

    url: str
    key: str = field(repr=False)
    model: str
    trial_cases: int | None = None
    """Where `check` is asking: about how many cases to try."""
    unwanted: threading.Event = field(default_factory=threading.Event)


class Harness(ABC):
    """A harness is another program that asks a set's cases of an endpoint and scores the episodes."""

    source: str
    """What it runs, in a few words."""
    digest: str
    """A hash of its task and of the settings that bear on its scores."""
    cases: Sequence[Case] = ()
    """Empty where only a read shows them."""

    def __init__(self, settings: HarnessSettings, source_files: Sequence[str]) -> None:
        self._settings, self._source_files = settings, [*source_files, *settings.sources]
        try:
            self._files_digest = _digest_of_files(self._source_files)
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}; correct `sources`") from None

    def read(self, request: HarnessRequest, folders: Path) -> CaseScores:
        """Runs the harness once, in a new folder among `folders`. Raises HarnessFailed."""
        settings = self._settings
        try:
            if _digest_of_files(self._source_files) != self._files_digest:
                raise HarnessFailed(_CHANGED)
            folder = _new_folder(folders)
            results, output = folder / "results", folder / "output.log"
            results.mkdir()
            environment = harness_environment(settings.pass_env, urlsplit(request.url).hostname or "") | {
                "SIDECAR_BASE_URL": request.url,
                "SIDECAR_API_KEY": request.key,
                "SIDECAR_MODEL": request.model,
                "SIDECAR_OUTPUT": str(results),
            }
            command, variables = self._command(request, results)
            code = run_to_the_end(
                command, {**variables, **environment}, output, settings.harness_timeout, request.unwanted
            )
            if code:
                raise HarnessFailed(self._meaning_of(code), f"{output} ends:\n{last_lines(output)}")
            return self._scores_in(results, output)
        except OSError as error:
            raise HarnessFailed(
                f"the harness's files cannot be used ({error.strerror})", str(error)
            ) from None

    def _scores_in(self, results: Path, output: Path) -> CaseScores:
        settings = self._settings
        try:
            return read_output(
                results, HarnessOptions(settings.metric, settings.filter, settings.cluster_field, texts=True)
            )
        except InputError as error:
            # The readers of logs name their options as the flags of `compare`.
            problem = re.sub(r"--(metric|filter|cluster)-?(field)?", _as_setting, str(error))
            detail = f"{problem}\nThe harness's output ends:\n{last_lines(output, 4)}"
            raise HarnessFailed("the harness left no scores that can be read", detail) from None

    @abstractmethod
    def _command(self, request: HarnessRequest, results: Path) -> tuple[list[str], Mapping[str, str]]:
        """The words to run, and the variables that this kind of harness gets unless the user passes them."""

    def _meaning_of(self, code: int) -> str:
        return (
            f"the harness was ended by signal {-code}" if code < 0 else f"the harness exited with code {code}"
        )

    def _digest_with(self, *facts: object) -> str:
        chosen = self._settings.metric, self._settings.filter, self._settings.cluster_field
        text = json.dumps([self._files_digest, chosen, *facts], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()


class CommandHarness(Harness):
    """Any program that leaves a score table, an Inspect log or lm-evaluation-harness samples."""

    def __init__(self, settings: HarnessSettings, samples: int) -> None:
        command = settings.command
        if not shutil.which(command[0]):
            raise InputError(f"{command[0]}: no such program; give `command` its full path")
        named = (word.rpartition("=")[2] for word in command if word.endswith(_SOURCE_ENDINGS))
        super().__init__(settings, [name for name in named if Path(name).is_file()])
        self._samples = samples
        # Its other words stay out of the log, since one of them may be a key.
        self.source = Path(command[0]).name
        self.digest = self._digest_with([Path(command[0]).name, *command[1:]])

    def _command(self, request: HarnessRequest, results: Path) -> tuple[list[str], Mapping[str, str]]:
        values = {"url": request.url, "model": request.model, "output": results, "samples": self._samples}
        words = [*self._settings.command, *(self._settings.check_args if request.trial_cases else ())]
        command = [_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in words]
        if "OPENAI_API_KEY" in self._settings.pass_env:  # it is for a model that grades
            return command, {}
        return command, {"OPENAI_BASE_URL": request.url, "OPENAI_API_KEY": request.key}


class InspectHarness(Harness):
    """An Inspect task. Making one loads the task, which shows its cases and most of its faults."""

    def __init__(self, settings: HarnessSettings, epochs: int | None, limit: int | None) -> None:
        """With no `epochs` the task has its own."""
        super().__init__(settings, [])
        self.source, self._epochs = str(settings.inspect), epochs
        self._task = {"task": settings.inspect, "task_args": settings.task_args, "limit": limit}
        description = self._describe()
        self._task_digest = description["digest"]
        self.cases = [Case(**case) for case in description["cases"]]
        options = {
            name: each for name, each in settings.inspect_options.items() if name not in _ONLY_CHANGE_SPEED
        }
        self.digest = self._digest_with(self._task_digest, settings.task_args, options, epochs)

    def _describe(self) -> Any:
        settings = self._settings
        with tempfile.TemporaryDirectory(prefix="holdlight-inspect-") as name:
            folder, output = Path(name), Path(name, "output.log")
            # A task may ask for its model as it loads.
            environment = harness_environment(settings.pass_env, "") | {"INSPECT_EVAL_MODEL": "mockllm/model"}
            command = self._main(folder, self._task)
            try:
                code = run_to_the_end(
                    command, environment, output, settings.harness_timeout, threading.Event()
                )
            except HarnessFailed as error:
                raise InputError(f"{error.detail or self.source}: {error}") from None
            if not code:
                return json.loads((folder / "description.json").read_text())
            if "No module named 'inspect_ai'" in (said := last_lines(output)):
                raise InputError(
                    f"{command[0]} has no Inspect; install inspect-ai and openai there,"
                    " or give the set a `python` that has them"
                )
            raise InputError(f"{self.source}: the task does not load:\n{said}")

    def _command(self, request: HarnessRequest, results: Path) -> tuple[list[str], Mapping[str, str]]:
        settings, model = self._settings, f"openai-api/sidecar/{request.model}"
        options = _INSPECT_DEFAULTS | settings.inspect_options
        # A long reply in a full batch takes more than the ten minutes that OpenAI's client would wait.
        model_args = {"client_timeout": settings.harness_timeout} | settings.inspect_options.get(
            "model_args", {}
        )
        options |= {"model": model, "model_args": model_args, "epochs": self._epochs, "log_dir": str(results)}
        asked = self._task | {"digest": self._task_digest, "eval": options}
        if most := request.trial_cases:
            tried = random.Random(0).sample(self.cases, min(most, len(self.cases)))
            asked["only_cases"] = [case.id for case in tried]
        return self._main(results.parent, asked), {"INSPECT_EVAL_MODEL": model}

    def _main(self, folder: Path, asked: Mapping[str, object]) -> list[str]:
        (file := folder / "request.json").write_text(json.dumps(asked, default=str))
        # -P keeps this package's modules from hiding the task's own.
        return [self._settings.python or sys.executable, "-P", inspect_main.__file__, str(file)]

    def _meaning_of(self, code: int) -> str:
        return _CHANGED if code == inspect_main.TASK_CHANGED else super()._meaning_of(code)


def cases_in(rows: pa.Table) -> list[Case]:
    """The cases that rows of the log name, with their prompts where the harness recorded them."""
    prompts = dict(zip(rows["case_id"].to_pylist(), rows["prompt"].to_pylist(), strict=True))
    return [Case(case_id, _as_prompt(text or ""), "") for case_id, text in prompts.items()]


def _as_prompt(text: str) -> Prompt:
    if text.startswith("[{"):
        with suppress(ValueError, KeyError, TypeError):
            return [{"role": turn["role"], "content": str(turn["content"])} for turn in json.loads(text)]
    return text


def _as_setting(flag: re.Match[str]) -> str:
    return f"the set's `{'_'.join(filter(None, flag.groups()))}`"


def _new_folder(folders: Path) -> Path:
    """A name is never used twice, since the harness of a sidecar that was killed may still be writing."""
    folders.mkdir(exist_ok=True)
    numbers = sorted(int(each.name) for each in folders.iterdir() if each.name.isdecimal())
    for old in numbers[: 1 - FOLDERS_KEPT]:
        shutil.rmtree(folders / str(old), ignore_errors=True)
    (folder := folders.absolute() / str(max(numbers, default=0) + 1)).mkdir()
    return folder


def _digest_of_files(names: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for path in (file for name in names for file in _files_in(Path(name))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for each in sorted(path.iterdir()):
        if not each.name.startswith((".", "__pycache__")):
            yield from _files_in(each)


class HarnessFailed(Exception):
    """The message reaches the trainer, so it quotes nothing of the harness. `detail` is for the operator."""

    def __init__(self, problem: str, detail: str = "") -> None:
        super().__init__(problem)
        self.detail = detail


def harness_environment(passed: Sequence[str], engine_host: str) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if _INHERITED.fullmatch(name) and not _URL_WITH_PASSWORD.search(value)
    }
    environment |= _NO_REPORTING | {name: os.environ[name] for name in passed if name in os.environ}
    direct = ",".join(filter(None, [engine_host, environment.get("no_proxy") or environment.get("NO_PROXY")]))
    # Without a fixed hash seed, cases that pass through a set would be numbered anew in each read.
    python = {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0"}
    return environment | python | {"no_proxy": direct, "NO_PROXY": direct}


def run_to_the_end(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: Path,
    timeout: float,
    unwanted: threading.Event,
) -> int:
    """The command's exit code. However it ends, all that it started is gone by then."""
    with output.open("w", buffering=1, encoding="utf-8") as file:
        try:
            process = Process(command, environment, file.write)
        except OSError as error:
            raise HarnessFailed(f"the harness cannot be started ({error.strerror})", command[0]) from None
        deadline = time.monotonic() + timeout
        # A child that starts a session of its own leaves the process group, so each is noted while it can be.
        descendants: set[psutil.Process] = set()
        try:
            while not wait([process.exited], _POLL_SECONDS).done:
                with suppress(psutil.Error):
                    descendants.update(psutil.Process(process.pid).children(recursive=True))
                descendants = {each for each in descendants if each.is_running()}
                if unwanted.is_set():
                    raise HarnessFailed("the harness was interrupted")
                if time.monotonic() > deadline:
                    raise HarnessFailed(f"the harness did not finish in {timeout:g} s, its harness_timeout")
        finally:
            process.signal(signal.SIGTERM)
            wait([process.exited], CLEANUP_SECONDS)
            for each in descendants:
                with suppress(psutil.Error):
                    each.kill()
            process.end(signal.SIGKILL)
    return process.exited.result()
