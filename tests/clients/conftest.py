import pytest
from api import TINY, http_client, openai_client


@pytest.fixture(scope="session")
def server(serve):
    with serve(*TINY) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with openai_client(server) as opened:
        yield opened


@pytest.fixture(scope="session")
def http(server):
    with http_client(server) as opened:
        yield opened
