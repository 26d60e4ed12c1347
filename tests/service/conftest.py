import pytest

from tests.harness.previous import previous_release


@pytest.fixture(scope="session")
def previous(tmp_path_factory):
    return previous_release(tmp_path_factory.mktemp("previous"))
