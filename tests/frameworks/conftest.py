import pytest


@pytest.fixture(scope="session")
def preloaded():
    return ["support.preload", "support.framework_jobs"]
