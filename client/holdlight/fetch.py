"""Fetching a run's own weights back from the sidecar."""

import tempfile
from itertools import groupby
from pathlib import Path

import grpc

from holdlight.channel import authorization, open_channel
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub


class FetchError(RuntimeError):
    """The last good checkpoint could not be fetched."""


def fetch_checkpoint(address: str, request: wire.FetchRequest, folder: Path, timeout: float) -> None:
    """The files appear in `folder` only once all of them have arrived."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open_channel(address) as channel, tempfile.TemporaryDirectory(dir=folder) as partial:
            chunks = TrainerServiceStub(channel).Fetch(
                request, metadata=authorization("trainer"), timeout=timeout
            )
            for name, file_chunks in groupby(chunks, key=lambda chunk: Path(chunk.name).name):
                with Path(partial, name).open("wb") as file:
                    file.writelines(chunk.data for chunk in file_chunks)
            for arrived in Path(partial).iterdir():
                arrived.replace(folder / arrived.name)
    except grpc.RpcError as error:
        raise FetchError(f"the sidecar at {address} sent no checkpoint: {error.details()}") from None
    except OSError as error:
        raise FetchError(f"cannot write the checkpoint to {folder}: {error}") from error
