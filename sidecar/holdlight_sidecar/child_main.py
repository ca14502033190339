"""The far side of a `Child`: builds the object and answers calls until the parent goes."""

import os
import pickle
import signal
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pkgutil import resolve_name
from types import GeneratorType

from holdlight_sidecar.errors import InputError


def _serve(parent: socket.socket) -> None:
    requests = parent.makefile("rb")

    def reply(kind: str, value: object = None) -> None:
        parent.sendall(pickle.dumps((kind, value)))

    def report(error: Exception) -> None:
        if isinstance(error, InputError):
            reply("input", str(error))
        else:
            traceback.print_exception(error)
            reply("error", f"{type(error).__name__}: {error}")

    sys.path[:] = pickle.load(requests)
    try:
        target, args = pickle.load(requests)
        served = resolve_name(target)(*args)
    except Exception as error:
        report(error)
        requests.read()  # Stay, so that the parent hears this error and not a broken pipe.
        return
    reply("value")

    def answer_calls() -> None:
        while True:
            method, args = pickle.load(requests)
            try:
                result = getattr(served, method)(*args)
                if isinstance(result, GeneratorType):
                    for item in result:
                        reply("item", item)
                    result = None
                reply("value", result)
            except Exception as error:
                report(error)

    if not hasattr(served, "main_loop"):
        answer_calls()
    ThreadPoolExecutor(1).submit(answer_calls).add_done_callback(lambda _: os._exit(1))
    try:
        served.main_loop()
    finally:
        os._exit(1)  # Otherwise the other thread would go on answering for it.


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _descriptor = int(sys.argv[1])
    # A copy of the socket in a grandchild would hide this process's death from the parent.
    os.set_inheritable(_descriptor, False)
    _parent = socket.socket(fileno=_descriptor)
    os.register_at_fork(after_in_child=lambda: os.close(_parent.detach()) if _parent.fileno() >= 0 else None)
    with suppress(EOFError, ConnectionError):
        _serve(_parent)
