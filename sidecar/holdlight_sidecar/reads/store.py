"""The sidecar's own hold on checkpoints' files."""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from holdlight.staging import DESCRIPTION_FILES, identify
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import CheckpointAnnounced
from holdlight_sidecar.reads.failure import BadCheckpoint
from holdlight_sidecar.reads.tensors import files_in_use, read_json, read_tensors

MAX_DESCRIPTION_BYTES = 64 * 2**20
# --data may name a folder in which a trainer has a `checkpoints` of its own.
_OURS = re.compile("holdlight-[0-9a-f]{32}")
_OVERWRITTEN = "was overwritten after it was announced; save each checkpoint to a folder of its own"


class CheckpointStore:
    def __init__(self, folder: Path, roots: Sequence[Path]) -> None:
        self.folder = folder.resolve()
        self._roots = [root.expanduser().resolve() for root in roots]
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def secure(self, upload: wire.Checkpoint, *, copy: bool) -> CheckpointAnnounced:
        """Take hard links, or copies, so that the trainer's rotation cannot take the files."""
        if upload.HasField("prompt"):
            return CheckpointAnnounced(prompt=upload.prompt)
        announced = CheckpointAnnounced(path=upload.path, folder=f"holdlight-{uuid.uuid4().hex}")
        try:
            self._take(upload, announced, copy)
        except (BadCheckpoint, OSError, ValueError) as error:
            self.remove(announced.folder)
            where = upload.path or "the live model"
            return CheckpointAnnounced(
                path=upload.path, failure=f"{where}: {getattr(error, 'strerror', error)}"
            )
        return announced

    def path(self, announced: CheckpointAnnounced) -> Path:
        return self.folder / announced.folder

    def check(self, announced: CheckpointAnnounced) -> None:
        """A hard link does not survive a save in place, so look again after every use."""
        for noted in announced.files:
            try:
                now = identify(self.path(announced) / noted.name)
            except FileNotFoundError:
                raise BadCheckpoint(f"the sidecar's copy of {noted.name} is gone") from None
            if (now.size, now.modified_ns) != (noted.size, noted.modified_ns):
                raise BadCheckpoint(f"{noted.name} {_OVERWRITTEN}")

    def detach(self, announced: CheckpointAnnounced) -> None:
        """Replace links that the trainer can still write through with copies."""
        for noted in announced.files:
            kept = self.path(announced) / noted.name
            if kept.stat().st_nlink > 1:
                partial = kept.with_suffix(".partial")
                _copy(kept, partial)
                self.check(announced)
                partial.replace(kept)
        self.check(announced)

    def remove(self, name: str) -> None:
        if name:
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def remove_all_but(self, names: Collection[str]) -> None:
        for folder in self.folder.iterdir():
            if _OURS.fullmatch(folder.name) and folder.name not in names:
                self.remove(folder.name)

    def _take(self, upload: wire.Checkpoint, announced: CheckpointAnnounced, copy: bool) -> None:
        source = Path(upload.staged_path if os.path.isdir(upload.staged_path) else upload.path)
        if not (source.is_absolute() and source.is_dir()):
            raise BadCheckpoint("no such folder; it must be saved first, on a disk that the sidecar shares")
        target = self.path(announced)
        target.mkdir()
        for name in DESCRIPTION_FILES:
            if (source / name).exists():
                if (allowed := self._allowed(source / name)).stat().st_size > MAX_DESCRIPTION_BYTES:
                    raise BadCheckpoint(f"{name} is over {MAX_DESCRIPTION_BYTES >> 20} MiB")
                _copy(allowed, target / name)
                read_json(target / name)
        at_the_call = {noted.name: noted for noted in upload.files}
        for file in filter(Path.exists, files_in_use(source)):
            now = identify(file)
            if at_the_call and at_the_call.get(file.name) != now:
                raise BadCheckpoint(f"{file.name} {_OVERWRITTEN}")
            allowed = self._allowed(file)
            if not copy:
                with suppress(OSError):  # another file system
                    os.link(allowed, target / file.name)
            if not (target / file.name).exists():
                _copy(allowed, target / file.name)
            if identify(file) != now:
                raise BadCheckpoint(f"{file.name} {_OVERWRITTEN}")
            announced.files.append(identify(target / file.name))
        read_tensors(target)

    def _allowed(self, file: Path) -> Path:
        """A trainer can fetch its checkpoints back, so it must not be able to name just any file."""
        real = file.resolve()
        status = real.stat()
        if not stat.S_ISREG(status.st_mode) or (
            real.parent.parent == self.folder and _OURS.fullmatch(real.parent.name)
        ):
            raise BadCheckpoint(f"{file.name} is not a plain file of the trainer's")
        if not any(map(real.is_relative_to, self._roots)) and (self._roots or status.st_uid != os.getuid()):
            problem = "is outside every --checkpoint-root" if self._roots else "belongs to another user"
            raise BadCheckpoint(f"{file.name} {problem}; start the sidecar with --checkpoint-root FOLDER")
        return real


def _copy(source: Path, target: Path) -> None:
    shutil.copy2(source, target)
    with target.open("rb") as written:
        os.fsync(written.fileno())
