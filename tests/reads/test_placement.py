import os

import pytest

from holdlight_sidecar.engines import placement
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.errors import InputError


def install_vllm(monkeypatch, version):
    monkeypatch.setattr(placement.util, "find_spec", lambda name: name != "vllm" or version)
    monkeypatch.setattr(placement.metadata, "version", lambda _: version)


@pytest.mark.parametrize(
    ("version", "gpu", "engine", "advice"),
    [
        (None, None, "transformers", "pip install vllm"),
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


def test_a_busy_gpu_needs_a_memory_share(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$1" = --id=1 ] && echo 4 || echo 61000\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    placement.require_idle_gpus(EngineSettings(gpu="1"))
    placement.require_idle_gpus(EngineSettings(gpu="0", gpu_memory_share=0.1))
    with pytest.raises(InputError, match="61,000 MiB of it is in use"):
        placement.require_idle_gpus(EngineSettings(gpu="0"))
