"""Temporary folders for weights, which are too large to be left behind by a process that is killed."""

import subprocess
import tempfile
from pathlib import Path

# Deletes a folder once its owner's pipe closes. It leaves the owner's family, which is killed with it.
_DELETE_ON_EXIT = ["/bin/sh", "-c", 'exec 3<&0; (trap "" INT TERM HUP; read line <&3; rm -rf -- "$0") &']


class ScratchFolder:
    """A folder under TMPDIR that is deleted when this object is, or however its process ends."""

    def __init__(self, prefix: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix))
        command = [*_DELETE_ON_EXIT, str(self.path)]
        deleter = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        deleter.wait()
        self._pipe = deleter.stdin
