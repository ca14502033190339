"""The commands that a follower may run: the trainer's, and those for a hold. No shell is involved."""

import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from types import FrameType

from holdlight.verdict import Verdict
from holdlight_sidecar.errors import InputError

_FIELDS = ("step", "since_step", "last_good_step", "last_good_path", "headline", "summary")

log = logging.getLogger("holdlight")


class HoldCommand:
    """The user's command for `flag`, which runs beside the follower each time a hold or a stop begins."""

    def __init__(self, flag: str, command: str) -> None:
        self._flag = flag
        try:
            self._words = _runnable(shlex.split(command))
        except ValueError as error:
            raise InputError(f"{flag}: {error}; quote it as you would in a shell") from None
        self._running: list[threading.Thread] = []

    def start(self, run: str, run_id: str, verdict: Verdict) -> None:
        values = {"run": run, "run_id": run_id} | asdict(verdict)
        variables = {
            f"HOLD_{name.upper()}": "" if values[name] is None else str(values[name]).replace("\0", "")
            for name in ("run", "run_id", *_FIELDS)
        }
        self._running.append(threading.Thread(target=self._run, args=[variables, json.dumps(values)]))
        self._running[-1].start()

    def wait(self) -> None:
        for thread in self._running:
            thread.join()

    def _run(self, variables: dict[str, str], as_json: str) -> None:
        try:
            # Its output joins the messages, so that `--json` stays JSON.
            subprocess.run(
                self._words,
                input=as_json,
                text=True,
                env=os.environ | variables,
                stdout=sys.__stderr__,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            log.warning("holdlight: the %s command exited with %d", self._flag, error.returncode)
        except OSError as error:
            log.warning("holdlight: the %s command could not be started: %s", self._flag, error)


class Trainer:
    """The trainer's process. It shares the follower's terminal, and outlives the follower's faults."""

    def __init__(self, command: Sequence[str]) -> None:
        self._words = _runnable(command)
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def start(self) -> None:
        try:
            self._process = subprocess.Popen(self._words)
        except OSError as error:
            raise InputError(f"{self._words[0]}: {error.strerror}") from None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def has_exited(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def stop(self) -> None:
        if self._process and not (self._stopped or self.has_exited()):
            log.warning("holdlight: stopping the trainer, as the verdict advises")
            self._stopped = True
            self._process.terminate()

    def exit_code(self) -> int:
        """Waits for it. A stop that was asked for is no failure."""
        code = self._process.wait() if self._process else 0
        return 0 if self._stopped else 128 - code if code < 0 else code

    def failure(self) -> str:
        """What ended it, unless it finished or was stopped on advice."""
        if not (code := self.exit_code()):
            return ""
        return {128 + each: each.name for each in signal.Signals}.get(code, f"exit code {code}")

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        """Stay until the trainer has gone, for the checkpoint that it may save on its way out."""
        if self.has_exited():
            sys.exit(128 + number)
        if self._process and number == signal.SIGTERM:  # Ctrl-C reaches it from the terminal
            self._process.terminate()


def _runnable(words: Sequence[str]) -> Sequence[str]:
    """Checked at the start, and not hours later."""
    if not words or not shutil.which(words[0]):
        raise InputError(f"{words[0] if words else 'an empty command'}: no such program; check its path")
    return words
