"""Noticing a SIGTERM, such as a preemption, without installing a Python handler for it.

A Python handler would replace the trainer's, and would not run while the main thread is stuck in a
collective. So the signal is made to write to a pipe, and `signal.getsignal` shows what the trainer set.
"""

import atexit
import ctypes
import faulthandler
import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

# How long a process that SIGTERM would have killed at once may live on, to end its runs.
GRACE_SECONDS = 10.0


def _native_handler() -> int:
    """The address of the C function that handles SIGTERM, or 0 for the default. Python cannot see all."""
    getsig = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return int(getsig(signal.SIGTERM) or 0)


class SigtermWatch:
    """Notes a SIGTERM that the trainer handles. A fatal one is put off until `last_calls` have run."""

    def __init__(self) -> None:
        self.last_calls: list[Callable[[], None]] = []
        self._pid = os.getpid()
        self._handled, self._handled_input = os.pipe()
        self._fatal, self._fatal_input = os.pipe()
        for end in (self._handled, self._handled_input, self._fatal_input):
            os.set_blocking(end, False)
        self._own_handler: int | None = None
        self._received = False
        self._thread = threading.Thread(target=self._die_on_signal, name="holdlight-sigterm", daemon=True)
        self._thread.start()
        # A run that the signal is already ending no longer holds up the exit itself.
        atexit.register(self.wait_if_dying)
        # A child that inherited the pipes would report its own SIGTERM as its parent's.
        os.register_at_fork(
            before=self._release, after_in_parent=self._intercept, after_in_child=self._stop_noting
        )

    def begin(self, last_call: Callable[[], None]) -> None:
        """Forget earlier signals, and take whichever of the two hooks the trainer has left free."""
        self.received()
        self._received = False
        self.last_calls.append(last_call)
        with suppress(ValueError):  # not the main thread
            other = signal.set_wakeup_fd(self._handled_input, warn_on_full_buffer=False)
            if other not in (-1, self._handled_input):
                signal.set_wakeup_fd(other)
        self._intercept()

    def finish(self, last_call: Callable[[], None]) -> None:
        with suppress(ValueError):
            self.last_calls.remove(last_call)
        if not (self.last_calls or self._is_dying()):
            self._release()

    def received(self) -> bool:
        with suppress(BlockingIOError):
            while numbers := os.read(self._handled, 4096):
                self._received |= signal.SIGTERM in numbers
        return self._received or self._is_dying()

    def wait_if_dying(self) -> None:
        """Never returns once a fatal SIGTERM has come, so that the process exits by that signal."""
        if os.getpid() == self._pid and self._is_dying():
            self._thread.join()

    def _is_dying(self, timeout_ms: int | None = 0) -> bool:
        pipe = select.poll()
        pipe.register(self._fatal, select.POLLIN)
        return bool(pipe.poll(timeout_ms))

    def _intercept(self) -> None:
        # The first process of a container ignores a SIGTERM that it does not handle.
        if self.last_calls and os.getpid() == self._pid != 1 and not _native_handler():
            faulthandler.register(signal.SIGTERM, self._fatal_input, all_threads=False)
            self._own_handler = _native_handler() or None

    def _release(self) -> None:
        if _native_handler() == self._own_handler:
            faulthandler.unregister(signal.SIGTERM)

    def _stop_noting(self) -> None:
        if (other := signal.set_wakeup_fd(-1)) != self._handled_input:
            signal.set_wakeup_fd(other)

    def _die_on_signal(self) -> None:
        self._is_dying(timeout_ms=None)
        try:
            ending = threading.Thread(target=lambda: [call() for call in self.last_calls[:]], daemon=True)
            ending.start()
            ending.join(GRACE_SECONDS)
        finally:
            faulthandler.unregister(signal.SIGTERM)
            os.kill(self._pid, signal.SIGTERM)


@cache
def sigterm_watch(_pid: int) -> SigtermWatch:
    """The one watch of the process with that id."""
    return SigtermWatch()
