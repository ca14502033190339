"""An object that lives in a killable child process, so that its crashes and hangs stay there.

Pickles cross only a private socket pair between a process and the child that it started.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError

# Waits for the parent's pipe to close, then kills its own group. A thread in the child could not do
# this while native code holds the GIL.
_WATCHDOG = ["/bin/sh", "-c", "trap '' INT TERM HUP; read line; kill -s KILL 0"]


class ChildError(Exception):
    """The child's method raised. The child is still usable, unless this is a subclass."""


class ChildDied(ChildError):
    """The process is gone."""


class ChildTimeout(ChildError):
    """No reply came in time, and the process has been killed."""


class Child(AbstractContextManager["Child"]):
    """Builds `target(*args)` in a new process, where `target` is "module:factory".

    The constructor returns at once. An error of the factory is raised by `ready` or by the first call,
    whose time limit includes the building. `env` adds to the parent's environment. The child prints to
    the end of `output`, else to stderr. One thread makes calls; any thread may `kill`.

    If the object has a `main_loop` method, that runs on the child's main thread, and calls run on another.
    """

    def __init__(
        self, target: str, *args: object, env: Mapping[str, str] | None = None, output: Path | None = None
    ) -> None:
        self._built = False
        self._killing = threading.Lock()
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with theirs, ExitStack() as files:
            sink = files.enter_context(output.open("ab")) if output else 2
            self._watchdog = subprocess.Popen(
                _WATCHDOG, stdin=subprocess.PIPE, stdout=sink, stderr=sink, process_group=0
            )
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "holdlight_sidecar.child_main", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                env={**os.environ, **(env or {})},
                pass_fds=[theirs.fileno()],
                process_group=self._watchdog.pid,
            )
        self.pid = self._process.pid
        self._write(sys.path, None)
        self._write((target, args), None)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ready(self, timeout: float | None = None) -> None:
        """Wait until the object is built."""
        if not self._built:
            try:
                self._read(timeout)
            except (ChildError, InputError):
                self.kill()
                raise
            self._built = True

    def send(self, method: str, *args: object, timeout: float | None = None) -> None:
        """Start a call. Replies come in the order of the calls."""
        self._write((method, args), timeout)

    def receive(self, timeout: float | None = None) -> Any:
        self.ready(timeout)
        return self._read(timeout)[1]

    def call(self, method: str, *args: object, timeout: float | None = None) -> Any:
        self.ready(timeout)
        self.send(method, *args, timeout=timeout)
        return self.receive(timeout)

    def stream(self, method: str, *args: object, timeout: float | None = None) -> Iterator[Any]:
        """The items of a generator method, each within `timeout`. Leaving early kills the child."""
        self.ready(timeout)
        self.send(method, *args, timeout=timeout)
        try:
            while (reply := self._read(timeout))[0] == "item":
                yield reply[1]
        except GeneratorExit:
            self.kill()
            raise

    def kill(self) -> None:
        """End the child and all that it started."""
        with self._killing:
            # The group's id cannot be reused until its leader, the watchdog, is reaped.
            if self._watchdog.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._watchdog.pid, signal.SIGKILL)
                self._process.kill()
                self._process.wait()
                self._watchdog.communicate()
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that waits for a reply.
                self._replies.close()
                self._socket.close()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _write(self, message: object, timeout: float | None) -> None:
        data = pickle.dumps(message)
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(data)
        except OSError as error:
            raise self._lost(error, timeout) from None

    def _read(self, timeout: float | None) -> tuple[str, Any]:
        try:
            self._socket.settimeout(timeout)
            kind, value = pickle.load(self._replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise self._lost(error, timeout) from None
        if kind == "input":
            raise InputError(value)
        if kind == "error":
            raise ChildError(value)
        return kind, value

    def _lost(self, cause: Exception, timeout: float | None) -> ChildError:
        if isinstance(cause, TimeoutError):
            self.kill()
            return ChildTimeout(f"no reply in {timeout:g} s")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)  # Let it report its own exit code.
        self.kill()
        code = self._process.returncode
        how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        return ChildDied(f"the process {how}")
