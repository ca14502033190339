"""Commands and temporary folders that never outlive the process that made them."""

import io
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, SIGTERM
from typing import IO

GRACE_SECONDS = 60
LEFTOVER_SECONDS = 5
_LONGEST_LINE = 2**16
# Leads the group. Its input closes if we are killed, and it then ends the group as `end` would have.
_WATCHDOG = f"trap '' INT TERM HUP; echo; read line; kill -s TERM 0; sleep {GRACE_SECONDS}; kill -s KILL 0"

# Deletes a folder once its owner's pipe closes. It leaves the owner's family, which is killed with it.
_DELETE_ON_EXIT = ["/bin/sh", "-c", 'exec 3<&0; (trap "" INT TERM HUP; read line <&3; rm -rf -- "$0") &']


class Process:
    """A command in a group of its own, which Ctrl-C does not reach. Raises OSError if it cannot start."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_line: Callable[[str], object],
        folder: str | None = None,
    ) -> None:
        self.exited: Future[int] = Future()
        """Its exit code, once the whole group has gone and all its output is relayed."""
        self.was_signalled = False
        """By `signal`, while it was still running."""
        self._code: int | None = None
        self._signalling = threading.RLock()  # a signal handler may come in while it is held
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        assert self._watchdog.stdout
        self._watchdog.stdout.readline()  # its traps are set
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=folder,
                process_group=self._watchdog.pid,
            )
        except BaseException:
            self._kill_group()
            raise
        self.pid = self._process.pid
        self._relay = threading.Thread(target=_relay, args=[self._process.stdout, on_line], daemon=True)
        self._relay.start()
        threading.Thread(target=self._reap, daemon=True).start()

    def signal(self, number: int) -> None:
        with self._signalling:
            self.was_signalled |= self._code is None
            # The group's id cannot be reused until its leader is reaped.
            if self._watchdog.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._watchdog.pid, number)

    def end(self, number: int = SIGTERM) -> None:
        self.signal(number)
        try:
            wait([self.exited], GRACE_SECONDS)
        finally:
            self.signal(SIGKILL)
            self.exited.result()

    def _reap(self) -> None:
        self._code = self._process.wait()
        # A shell dies of a signal at once, while the trainer under it may still be saving.
        self._relay.join(GRACE_SECONDS if self.was_signalled else LEFTOVER_SECONDS)
        self._kill_group()
        self._relay.join(1)
        self.exited.set_result(self._code)

    def _kill_group(self) -> None:
        self.signal(SIGKILL)
        with self._signalling:
            self._watchdog.communicate()


def _relay(output: IO[bytes], on_line: Callable[[str], object]) -> None:
    with io.TextIOWrapper(output, "utf-8", errors="replace", newline="") as text:
        while line := text.readline(_LONGEST_LINE):
            # On a full disk the pipe must still drain, or the process would block.
            with suppress(OSError):
                on_line(line)


def last_lines(output: Path, count: int = 12) -> str:
    """The end of a file that a process printed to."""
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - 2**13, 0))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-count:])


class ScratchFolder:
    """A folder under TMPDIR for large files. It is deleted when this object is, or its process ends."""

    def __init__(self, prefix: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix))
        command = [*_DELETE_ON_EXIT, str(self.path)]
        deleter = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        deleter.wait()
        self._pipe = deleter.stdin
