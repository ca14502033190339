"""A log of each released format opens whole. The files under formats/ are never regenerated."""

import gzip
import json
from pathlib import Path

import pytest

import holdlight
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.log.schema import FORMAT_VERSION
from holdlight_sidecar.log.verify import verify
from holdlight_sidecar.source import open_source
from sidecar_process import Sidecar
from submitted import submit

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_log_opens_whole_and_its_runs_go_on(version, tmp_path):
    expected, sidecar = json.loads((FORMATS / f"{version}.json").read_text()), Sidecar(tmp_path)
    sidecar.data.mkdir()
    (sidecar.data / "log.duckdb").write_bytes(
        gzip.decompress((FORMATS / f"{version}.duckdb.gz").read_bytes())
    )
    with open_source(sidecar.data) as source:
        runs = {run.label: run for run in source.status().runs}
    summary = {
        label: [STATE_NAMES[run.verdict.state], run.rollouts, run.reads] for label, run in runs.items()
    }
    assert summary == expected["runs"]

    sidecar.start()
    try:
        assert {view: len(sidecar.sql(f"FROM {view}")) for view in expected["rows"]} == expected["rows"]
        with holdlight.connect(
            sidecar.address, run="submitted", resume=runs["submitted"].id, resume_step=1
        ) as run:
            assert submit(run, 2, 0.3).hold
        assert sidecar.sql("FROM events WHERE lower(hex(hash)) = ?", expected["head"])
        with open_source(sidecar.data) as source:
            *_, last = verify(source.query)
        assert last.verified == last.events
    finally:
        sidecar.stop()
