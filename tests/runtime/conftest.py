import pytest


@pytest.fixture(autouse=True)
def three_workers(monkeypatch):
    """So that the threads are tested on any machine."""
    monkeypatch.setattr("mmdet_wsal.utils.parallel.core_count", lambda: 3)
