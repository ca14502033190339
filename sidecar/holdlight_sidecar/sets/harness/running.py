"""Running a harness's process: what it inherits, how long it may take, and how it is ended."""

import os
import re
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

import psutil

from holdlight_sidecar.process import Process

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
