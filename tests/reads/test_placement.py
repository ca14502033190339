import os

import pytest

from holdlight_sidecar.engines import placement
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.preflight.machine import check_gpus
from holdlight_sidecar.settings import Settings


def install_vllm(monkeypatch, version):
    monkeypatch.setattr(placement.util, "find_spec", lambda name: name != "vllm" or version)
    monkeypatch.setattr(placement.metadata, "version", lambda _: version)


@pytest.mark.parametrize(
    ("version", "gpu", "engine", "advice"),
    [
        (None, None, "transformers", "pip install 'vllm==0.32.*'"),
        ("0.36.0", "3", "transformers", "this is 0.36.0"),
        ("0.32.0+cpu", None, "vllm", ""),
        ("0.32.0", "3", "vllm", ""),
        ("0.32.0", None, "transformers", "name one with --gpu"),
    ],
)
def test_the_engine_follows_what_is_installed_and_named(monkeypatch, version, gpu, engine, advice):
    install_vllm(monkeypatch, version)
    chosen, given = placement.choose_engine(EngineSettings(gpu=gpu))
    assert (chosen, advice in given, bool(given)) == (engine, True, bool(advice))


def test_asking_for_vllm_never_falls_back(monkeypatch):
    install_vllm(monkeypatch, None)
    with pytest.raises(InputError, match="vLLM cannot run"):
        placement.choose_engine(EngineSettings(engine="vllm"))


def test_the_engine_sees_only_the_gpus_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert placement.engine_environment(EngineSettings())["CUDA_VISIBLE_DEVICES"] == ""
    assert placement.engine_environment(EngineSettings(gpu="2"))["CUDA_VISIBLE_DEVICES"] == "2"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """An nvidia-smi for three GPUs. Each call of it takes the next list of MiB in use, and keeps the last."""
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\ncd {tmp_path}; set -- report-*; cat $1; [ $# = 1 ] || rm $1\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def report(*readings):
        for call, used in enumerate(readings):
            rows = (f"{number}, GPU-{number}abc-def, {mib}\n" for number, mib in enumerate(used))
            (tmp_path / f"report-{call}").write_text("".join(rows))

    report([61000, 4, "[N/A]"])
    return report


def test_a_busy_gpu_needs_a_memory_share(gpus):
    for free in [{"gpu": "1"}, {"gpu": "GPU-1abc"}, {"gpu": "0", "gpu_memory_share": 0.1}]:
        placement.GpuClaim(EngineSettings(**free)).require_free()
    for gpu, problem in [("1,0", "61,000 MiB of it is in use"), ("2", "cannot say"), ("3", "cannot say")]:
        with pytest.raises(InputError, match=problem):
            placement.GpuClaim(EngineSettings(gpu=gpu)).require_free()


def test_a_restart_waits_for_the_last_engines_memory_but_not_for_ever(gpus, monkeypatch):
    gpus([4], [70000], [30000], [4], [70000])
    claim = placement.GpuClaim(EngineSettings(gpu="0"))
    claim.require_free()
    claim.require_free()
    monkeypatch.setattr(placement, "RELEASE_SECONDS", 0)
    with pytest.raises(InputError, match="70,000 MiB"):
        claim.require_free()


@pytest.mark.parametrize("allotted", ["1,2", "GPU-1abc-def, GPU-2abc"])
def test_a_gpu_outside_the_jobs_allotment_is_refused(gpus, monkeypatch, allotted, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allotted)
    placement.require_allotted("--gpu", "1,GPU-2abc-def")
    refused = pytest.raises(InputError, match="GPU 0 is not in CUDA_VISIBLE_DEVICES")
    with refused, open_engine(EngineSettings(model="unread", gpu="0,1"), [], tmp_path / "engine.log"):
        pass


def test_check_knows_a_gpu_by_either_name_and_warns_when_none_is_used(gpus):
    assert check_gpus(Settings(gpu="1"), "GPU-1abc-def").figures == {"shared": ["1"]}
    assert check_gpus(Settings(gpu="1"), "GPU-0abc-def").status == "ok"
    assert check_gpus(Settings(), None).status == "warning"
