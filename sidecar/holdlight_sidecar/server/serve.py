"""Running a sidecar until it is told to stop."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from holdlight.channel import KEEPALIVE, MAX_MESSAGE_BYTES, open_channel
from holdlight.connection import deliver_abandoned
from holdlight.spool import note_sidecar
from holdlight.v1 import operator_pb2_grpc, trainer_pb2_grpc
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.server.access import Access
from holdlight_sidecar.server.assembly import Sidecar, assemble
from holdlight_sidecar.server.changes import Changes
from holdlight_sidecar.server.checkpoint_transfers import CheckpointTransfers
from holdlight_sidecar.server.metrics.collector import Collector, expose
from holdlight_sidecar.server.metrics.runs import Tally
from holdlight_sidecar.server.operator_service import OperatorService
from holdlight_sidecar.server.trainer_service import TrainerService
from holdlight_sidecar.server.webhook import Webhook
from holdlight_sidecar.settings import Settings

MAX_CALLS = 4096
SERVICES = ("holdlight.v1.TrainerService", "holdlight.v1.OperatorService")
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a second sidecar could bind the same port and take half the connections.
    ("grpc.so_reuseport", 0),
    # A trainer whose host has vanished must not pass for connected, and clients ask the same of the sidecar.
    *KEEPALIVE,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]

logger = structlog.get_logger()


def serve(settings: Settings) -> None:
    os.umask(0o077)
    access = Access()
    tally, webhook = Tally(), Webhook.from_settings(settings)
    observers = [tally.observe, webhook.observe] if webhook else [tally.observe]
    with (
        webhook or nullcontext(),
        assemble(settings, observers) as sidecar,
        expose(settings.metrics, Collector(sidecar, tally, webhook)) as metrics_address,
    ):
        asyncio.run(_serve(settings, sidecar, access, metrics_address))


async def _serve(settings: Settings, sidecar: Sidecar, access: Access, metrics_address: str) -> None:
    changes = Changes()
    sidecar.journal.listeners.append(changes.announce)
    transfers = CheckpointTransfers(sidecar.journal, sidecar.ingest.store, settings.receive_gb * 1e9)
    trainers = TrainerService(sidecar.journal, sidecar.ingest, access, changes, transfers)
    server = await _grpc_server(trainers, OperatorService(sidecar.journal, access, changes, sidecar.reader))
    address = f"{settings.listen.rpartition(':')[0]}:{_bind(server, settings)}"
    # Commands given --data cannot know a name that the certificate is good for.
    local = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" if settings.tls_cert else address
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    note_sidecar(address, sidecar.folder.path)
    await server.start()
    sidecar.folder.announce(local)
    logger.info("listening", grpc=address, metrics=metrics_address, data=str(sidecar.folder.path))

    # Each of these ends early only by raising. A sidecar that cannot log or read must not look healthy.
    duties: list[asyncio.Future[Any]] = [
        asyncio.create_task(stop.wait()),
        asyncio.wrap_future(sidecar.journal.stopped),
        asyncio.create_task(trainers.end_silent_runs(60 * settings.silent_minutes)),
    ]
    reading = ThreadPoolExecutor(1, "reader")
    if sidecar.reader:
        duties.append(asyncio.wrap_future(reading.submit(sidecar.reader.run)))
    threading.Thread(target=_collect_spooled, args=[address, trainers], daemon=True).start()
    done, _ = await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
    await server.stop(grace=0.2)
    if sidecar.reader:
        sidecar.reader.stop()
    reading.shutdown()
    for duty in done:
        duty.result()
    logger.info("stopped")


def _collect_spooled(address: str, trainers: TrainerService) -> None:
    """A trainer that ended while the sidecar was away has left its last events on this machine."""
    try:
        with suppress(grpc.RpcError, OSError), open_channel(address) as channel:
            deliver_abandoned(address, channel)
    finally:
        trainers.collecting = False


async def _grpc_server(trainers: TrainerService, operators: OperatorService) -> grpc.aio.Server:
    server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
    trainer_pb2_grpc.add_TrainerServiceServicer_to_server(trainers, server)
    operator_pb2_grpc.add_OperatorServiceServicer_to_server(operators, server)
    checks = health.aio.HealthServicer()
    for service in SERVICES:
        await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server


def _bind(server: grpc.aio.Server, settings: Settings) -> int:
    try:
        if settings.tls_cert and settings.tls_key:
            pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
            return server.add_secure_port(settings.listen, grpc.ssl_server_credentials([pair]))
        return server.add_insecure_port(settings.listen)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; check --tls-cert and --tls-key") from None
    except RuntimeError:
        causes = (
            "it is in use, or the certificate and key do not match" if settings.tls_cert else "it is in use"
        )
        raise InputError(f"--listen {settings.listen}: cannot listen there; most likely {causes}") from None
