from contextlib import closing

import pytest

from simulated_job import World


@pytest.fixture
def world(tmp_path):
    """A sidecar with no model, in this process."""
    with closing(World(tmp_path)) as made:
        yield made.start()


@pytest.fixture
def engine_world(world):
    """The same with a scripted engine, which samples the set `math`."""
    world.frozen = {"math": "math"}
    return world.start()
