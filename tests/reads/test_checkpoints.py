"""Securing a checkpoint, and refusing one that is not whole."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from holdlight.staging import stage
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.checkpoints.weights import checkpoint_weights
from holdlight_sidecar.errors import ReadFailed

EMBEDDING, UP, HEAD = "model.embed_tokens.weight", "model.layers.0.up_proj.weight", "lm_head.weight"
TENSORS = {EMBEDDING: np.ones((5, 2), np.float32), UP: np.zeros((3, 2), np.float32)}


def save(folder, tensors, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / file)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return folder


@pytest.fixture
def start(tmp_path):
    return StartingModel(str(save(tmp_path / "start", TENSORS)))


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "kept", roots=[])


@pytest.mark.parametrize(
    "tensors",
    [
        {f"_orig_mod.{name}": tensor for name, tensor in TENSORS.items()},
        TENSORS | {HEAD: TENSORS[EMBEDDING].copy()},
        {HEAD: TENSORS[EMBEDDING], UP: TENSORS[UP]},
    ],
    ids=["compiled", "both tied names", "the head's name only"],
)
def test_the_same_weights_under_other_names(start, tmp_path, tensors):
    weights = checkpoint_weights(start, save(tmp_path / "saved", tensors))
    assert (list(weights.tensors), weights.digest()) == ([EMBEDDING, UP], start.digest)


def test_the_starting_model_is_known_by_its_weights(start, tmp_path):
    start.require_same(str(shutil.copytree(start.folder, tmp_path / "moved")), "this run")
    (tmp_path / "elsewhere").mkdir()
    other = save(tmp_path / "elsewhere/start", TENSORS | {UP: TENSORS[UP] + 1})
    with pytest.raises(ReadFailed, match="this run starts from"):
        start.require_same(str(other), "this run")


def test_shards_survive_a_folder_deleted_straight_after_the_call(start, store, tmp_path):
    folder, shards = tmp_path / "saved", {name: f"model-{n}.safetensors" for n, name in enumerate(TENSORS)}
    for name, shard in [*shards.items(), (UP, "model-stale.safetensors"), (UP, "optimizer.safetensors")]:
        save(folder, {name: TENSORS[name]}, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    upload = stage(1, folder)
    shutil.rmtree(folder)
    announced = store.take(upload, will_be_read=True)
    assert [file.name for file in announced.files] == list(shards.values())
    assert checkpoint_weights(start, store.path(announced)).digest() == start.digest


def overwrite(folder):
    file = folder / "model.safetensors"
    modified = file.stat().st_mtime_ns
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\x80?")
    os.utime(file, ns=(modified + 10**7,) * 2)  # the clock may not have ticked


def test_a_save_in_place_is_noticed_until_the_files_are_detached(store, tmp_path):
    folder = save(tmp_path / "saved", TENSORS)
    upload = stage(1, folder)
    overwrite(folder)
    assert "overwritten after it was announced" in store.take(upload, will_be_read=True).failure

    linked, detached = (store.take(stage(2, folder), will_be_read=True) for _ in range(2))
    store.detach(detached)
    overwrite(folder)
    store.check(detached)
    with pytest.raises(ReadFailed, match="overwritten"):
        store.check(linked)


def test_half_written_and_pickled_checkpoints_are_refused(store, tmp_path):
    folder = save(tmp_path / "saved", TENSORS)
    os.truncate(folder / "model.safetensors", 200)
    assert "half-written" in store.take(stage(1, folder), will_be_read=True).failure
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "no safetensors weights" in store.take(stage(1, folder), will_be_read=True).failure
    assert not list(store.folder.iterdir())


def test_roots_confine_checkpoints_through_symbolic_links_too(tmp_path):
    (root := tmp_path / "root").mkdir()
    store, outside = CheckpointStore(tmp_path / "kept", [root]), save(tmp_path / "outside", TENSORS)
    inside = save(root / "saved", TENSORS)
    assert not store.take(stage(1, inside), will_be_read=True).failure
    assert "outside every --checkpoint-root" in store.take(stage(1, outside), will_be_read=True).failure

    upload = stage(1, inside)
    upload.ClearField("staged_path")
    (inside / "config.json").unlink()
    (inside / "config.json").symlink_to(outside / "config.json")
    assert "outside every --checkpoint-root" in store.take(upload, will_be_read=True).failure


def test_a_trainers_own_folders_beside_the_kept_ones_are_read_and_never_removed(store):
    own = save(store.folder / "step-1", TENSORS)
    upload = stage(1, own)
    upload.ClearField("staged_path")
    announced = store.take(upload, will_be_read=True)
    assert not announced.failure
    upload.path = str(store.path(announced))
    assert "not a plain file of the trainer's" in store.take(upload, will_be_read=True).failure
    for name in store.folders():
        store.remove(name)
    assert (own / "model.safetensors").exists()
    assert not store.path(announced).exists()
