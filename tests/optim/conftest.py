import pytest

from shardtrain.optim import blockwise


@pytest.fixture(params=["decompositions", "products"])
def either_refresh(request, monkeypatch):
    """Runs a test with a CPU's way of refreshing preconditioners, and with a GPU's."""
    monkeypatch.setattr(blockwise, "prefers_products", lambda factors: request.param == "products")
