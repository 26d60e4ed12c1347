import pytest

from aw_ledger.transport.access import RedisAccess
from tests.harness.topologies import redis_cluster


@pytest.fixture(scope="session")
def cluster_url(tmp_path_factory):
    with redis_cluster(tmp_path_factory.mktemp("cluster")) as servers:
        yield servers[0].url


@pytest.fixture(params=["memory", "redis", "cluster"])
def access(request):
    if request.param != "memory":
        return RedisAccess(
            request.getfixturevalue(f"{request.param}_url"), cluster=request.param == "cluster"
        )
    return None
