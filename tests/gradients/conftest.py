import pytest


@pytest.fixture(autouse=True)
def verified_passes(monkeypatch):
    monkeypatch.setenv("AUTODIFF_VERIFY", "1")
