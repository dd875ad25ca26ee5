import pytest


@pytest.fixture(scope="session")
def preloaded():
    """These tests start their ranks with the launchers."""
    return []
