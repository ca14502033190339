"""The store keeps the sidecar's own links to, or copies of, the files of checkpoints."""

import os
import re
import shutil
import stat
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from holdlight.staging import CONFIG_FILES, DESCRIPTION_FILES, OVERWRITTEN, identify, is_url
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import CheckpointAnnounced
from holdlight_sidecar.checkpoints.remote import MAX_DESCRIPTION_BYTES, require_under, without_secrets
from holdlight_sidecar.checkpoints.tensors import files_in_use, read_json, read_tensors
from holdlight_sidecar.errors import BadCheckpoint
from holdlight_sidecar.log.database import make_durable

COPIED_AT_ONCE_BYTES = 64 * 2**20
MAX_REASON_CHARACTERS = 500
# --data may name a folder in which a trainer has a `checkpoints` of its own.
_OURS = re.compile("holdlight-[0-9a-f]{32}")
# The last two come from JSON of the wrong shape or depth.
_UNUSABLE = (BadCheckpoint, OSError, ValueError, AttributeError, RecursionError)


def failed(announced: CheckpointAnnounced, problem: Exception) -> CheckpointAnnounced:
    path = without_secrets(announced.path) if is_url(announced.path) else announced.path
    reason = str(getattr(problem, "strerror", None) or problem)[:MAX_REASON_CHARACTERS]
    return CheckpointAnnounced(
        path=path, failure=f"{path or 'the live model'}: {reason}", winner=announced.winner
    )


class CheckpointStore:
    """The folder of kept checkpoints. Each has a folder of its own there, which its announcement names."""

    def __init__(self, folder: Path, roots: Sequence[str | Path]) -> None:
        self.folder = folder.resolve()
        given = [str(root).removeprefix("file://") for root in roots]
        self._confined = bool(given)
        self._roots = [Path(root).expanduser().resolve() for root in given if not is_url(root)]
        self._url_roots = list(filter(is_url, given))
        self._pinning = threading.Lock()
        self._pinned: set[str] = set()
        self._remove_when_unpinned: set[str] = set()
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def take(self, upload: wire.Checkpoint, *, will_be_read: bool) -> CheckpointAnnounced:
        """Take hard links, or copies, so that the trainer's rotation cannot take the files.

        Links wait for the keeper, and are never copied if the checkpoint is skipped. Files that are
        elsewhere, or large and on another file system, are awaited.
        """
        if upload.HasField("prompt"):
            return CheckpointAnnounced(prompt=upload.prompt)
        announced = CheckpointAnnounced(path=upload.path, folder=f"holdlight-{uuid.uuid4().hex}")
        try:
            if upload.failure:
                raise BadCheckpoint(upload.failure)
            self.path(announced).mkdir()
            source = Path(upload.staged_path if os.path.isdir(upload.staged_path) else upload.path)
            if is_url(upload.path):
                self.require_allowed(upload.path)
                announced.awaited = upload.ticket or announced.folder
                announced.called_at_us = upload.called_at_us or time.time_ns() // 1000
            elif upload.ticket and not _sees(source, upload.files):
                announced.awaited = upload.ticket
            elif upload.ticket and self._is_slow_to_take(source, upload.files, self.path(announced)):
                # The trainer keeps its links while they are awaited. No verdict may name the empty folder.
                announced.awaited, announced.staged_path, announced.linked = upload.ticket, str(source), True
                announced.files.extend(upload.files)
            else:
                self._link_or_copy(source, upload.files, announced)
                # Scores can follow at once, and their verdict should find a small checkpoint safe to name.
                if not will_be_read and sum(file.size for file in announced.files) <= COPIED_AT_ONCE_BYTES:
                    self.detach(announced)
                    announced.linked = False
        except _UNUSABLE as error:
            self.remove(announced.folder)
            return failed(announced, error)
        return announced

    def copy_staged(self, awaited: CheckpointAnnounced) -> Exception | None:
        """Copy an awaited checkpoint from the trainer's file system. Returns the problem, if there is one."""
        try:
            self._link_or_copy(
                Path(awaited.staged_path), awaited.files, CheckpointAnnounced(folder=awaited.folder)
            )
        except _UNUSABLE as error:
            return error
        return None

    def prefetch(self, announced: CheckpointAnnounced) -> None:
        """Read a checkpoint's files into the system's cache, unless they would crowd it."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if sum(file.size for file in announced.files) <= memory / 4:
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                for noted in announced.files:
                    with (self.path(announced) / noted.name).open("rb") as file:
                        shutil.copyfileobj(file, nowhere, 2**22)

    def received(self, awaited: CheckpointAnnounced) -> CheckpointAnnounced:
        """What has come into an awaited checkpoint's folder, held to the same checks."""
        folder = self.path(awaited)
        try:
            for name in CONFIG_FILES:
                read_json(folder / name)
            read_tensors(folder)
            in_use = files_in_use(folder)
            for stale in set(folder.glob("*.safetensors")) - set(in_use):
                stale.unlink()
            make_durable(folder)
            make_durable(self.folder)
            return CheckpointAnnounced(
                path=awaited.path, folder=awaited.folder, files=map(identify, in_use), winner=awaited.winner
            )
        except _UNUSABLE as error:
            return failed(awaited, error)

    def require_allowed(self, url: str) -> None:
        require_under(url, self._url_roots)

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
                raise BadCheckpoint(f"{noted.name} {OVERWRITTEN}")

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

    def pin(self, announced: CheckpointAnnounced) -> None:
        """Put off the removal of a checkpoint that is being read until `unpin`."""
        with self._pinning:
            self._pinned.add(announced.folder)

    def unpin(self) -> None:
        with self._pinning:
            due, self._pinned, self._remove_when_unpinned = self._remove_when_unpinned, set(), set()
        for name in due:
            self.remove(name)

    def remove(self, name: str) -> None:
        with self._pinning:
            if name in self._pinned:
                self._remove_when_unpinned.add(name)
                return
        if _OURS.fullmatch(name):
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def folders(self) -> set[str]:
        """The names of the checkpoints that are on the disk, whatever the log says of them."""
        return {folder.name for folder in self.folder.iterdir() if _OURS.fullmatch(folder.name)}

    def _is_slow_to_take(self, source: Path, files: Sequence[wire.FileIdentity], target: Path) -> bool:
        """Whether the files are large, and would have to be copied."""
        if sum(file.size for file in files) <= COPIED_AT_ONCE_BYTES:
            return False
        weights, trial = self._allowed(source / Path(files[0].name).name), target / "trial"
        try:
            os.link(weights, trial)
        except OSError:
            return True
        trial.unlink()
        return False

    def _link_or_copy(
        self, source: Path, files: Sequence[wire.FileIdentity], announced: CheckpointAnnounced
    ) -> None:
        if not (source.is_absolute() and source.is_dir()):
            raise BadCheckpoint("no such folder; it must be saved first, on a disk that the sidecar shares")
        target = self.path(announced)
        for name in DESCRIPTION_FILES:
            if (source / name).exists():
                if (allowed := self._allowed(source / name)).stat().st_size > MAX_DESCRIPTION_BYTES:
                    raise BadCheckpoint(f"{name} is over {MAX_DESCRIPTION_BYTES >> 20} MiB")
                _copy(allowed, target / name)
                if name in CONFIG_FILES:
                    read_json(target / name)
        at_the_call = {noted.name: noted for noted in files}
        for file in filter(Path.exists, files_in_use(source)):
            now = identify(file)
            if at_the_call and at_the_call.get(file.name) != now:
                raise BadCheckpoint(f"{file.name} {OVERWRITTEN}")
            allowed = self._allowed(file)
            try:
                os.link(allowed, target / file.name)
                announced.linked = True
            except OSError:  # another file system
                _copy(allowed, target / file.name)
            if identify(file) != now:
                raise BadCheckpoint(f"{file.name} {OVERWRITTEN}")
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
        if not any(map(real.is_relative_to, self._roots)) and (
            self._confined or status.st_uid != os.getuid()
        ):
            problem = "is outside every --checkpoint-root" if self._confined else "belongs to another user"
            raise BadCheckpoint(f"{file.name} {problem}; start the sidecar with --checkpoint-root FOLDER")
        return real


def _sees(folder: Path, files: Sequence[wire.FileIdentity]) -> bool:
    """Whether these are the trainer's own files, and not others under the same names."""
    try:
        here = [folder / Path(noted.name).name for noted in files]
        same = bool(files) and list(map(identify, here)) == list(files)
        return same and all(os.access(file, os.R_OK) for file in here)
    except OSError:
        return False


def _copy(source: Path, target: Path) -> None:
    shutil.copy2(source, target)
    make_durable(target)
