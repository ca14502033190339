import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Nothing remembered from elsewhere, and no model unless a test asks for `embeddings`."""
    monkeypatch.setattr("holdlight_sidecar.sweeps.inventory.cache.folder", lambda: tmp_path / "cache")
    monkeypatch.setenv("HOLDLIGHT_EMBEDDING_MODEL", "none")


@pytest.fixture
def embeddings(own_cache, monkeypatch):
    monkeypatch.delenv("HOLDLIGHT_EMBEDDING_MODEL")
