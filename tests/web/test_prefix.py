import pytest
from starlette.responses import RedirectResponse
from starlette.testclient import TestClient

from fairslice.web.prefix import under_prefix


@pytest.mark.parametrize(
    ("status", "location", "sent"),
    [
        (303, "/jobs?name=a%2Fb#end", "/gpus/jobs?name=a%2Fb#end"),
        (307, "http://lab.test:8643/v1/jobs?all=1", "http://lab.test:8643/gpus/v1/jobs?all=1"),
        (303, "http://lab.test/provider/auth", "http://lab.test/provider/auth"),
    ],
    ids=["a page", "the leader", "a provider on the same host"],
)
def test_only_the_servers_own_redirects_get_the_prefix(status, location, sent):
    client = TestClient(
        under_prefix(RedirectResponse(location, status), "/gpus"), "http://lab.test"
    )
    assert client.get("/gpus", follow_redirects=False).headers["location"] == sent
