import pytest

from .omni_fixtures import Reference


@pytest.fixture(scope="session")
def omni(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("omni"))
