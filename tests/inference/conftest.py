import pytest


@pytest.fixture(autouse=True)
def use_three_cores(monkeypatch):
    """Exercise the multithreaded code paths on any machine."""
    monkeypatch.setattr("mmdet_wsal.utils.parallel.get_core_count", lambda: 3)
