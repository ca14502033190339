"""A real Ray cluster on loopback, a process for each node, that contacts no other host.

`ray start` cannot do that. Even with the dashboard and usage statistics off, its API server asks the clouds'
metadata addresses where it runs and reports that statistics are off, so that process is left out here.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Stops the search for the machine's address by a route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Node:
    """It has a temporary folder of its own, where its workers keep what they are sent."""

    def __init__(self, root, name, head_address="", environment=None):
        self.scratch = root / name
        self.scratch.mkdir()
        self.process = subprocess.Popen(
            [sys.executable, __file__, name, root, head_address],
            env=os.environ | _ENVIRONMENT | {"TMPDIR": str(self.scratch)} | (environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address = next(line for line in self.process.stdout if line.startswith("127.0.0.1:")).strip()

    def engines(self):
        """The engine process of each worker on it. Its parent is the actor."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * ("holdlight_sidecar.child_main" in process.cmdline())
        return found

    def kill(self):
        if self.process.poll() is None:
            node = psutil.Process(self.process.pid)
            for process in [*node.children(recursive=True), node]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.communicate()


class Cluster:
    """Each node has one CPU, so one worker, and a resource with its own name."""

    def __init__(self):
        # Short, as Ray's sockets are under it.
        self.root = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.nodes = []
        # Whoever can reach a cluster can run code on it. Nodes and sidecars inherit the token.
        self._token = mock.patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())

    @property
    def address(self):
        return self.nodes[0].address

    def add(self, name, **options):
        self.nodes.append(Node(self.root, name, self.address if self.nodes else "", **options))
        return self.nodes[-1]

    def __enter__(self):
        self._token.start()
        return self

    def __exit__(self, *_):
        for node in reversed(self.nodes):
            node.kill()
        self._token.stop()
        shutil.rmtree(self.root, ignore_errors=True)


def _be_a_node(name, root, head_address):
    from ray._private import node, parameter

    class Offline(node.Node):
        def start_api_server(self, **_):
            pass

    params = parameter.RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head_address or None,
        temp_dir=root,
        num_cpus=1,
        # Given, so that Ray looks for no accelerator; for a TPU it would ask a metadata server.
        num_gpus=0,
        resources={name: 1, "TPU": 0},
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        include_log_monitor=not head_address,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    running = Offline(params, head=not head_address, shutdown_at_exit=True, spawn_reaper=False)
    print(running.gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _be_a_node(*sys.argv[1:])
