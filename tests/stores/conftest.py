"""The stores are tested on an Azurite that refuses API versions that it does not know."""

import pytest

from tests.support.azurite import Azurite


@pytest.fixture(scope="session")
def azurite():
    with Azurite(check_api_version=True) as running:
        yield running
