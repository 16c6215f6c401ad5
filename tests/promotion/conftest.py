import pytest

from sft_core.store.storage import Store
from tests.promotion.deployment import Deployment
from tests.support import BYTES, chats


@pytest.fixture(scope="session")
def built(build):
    """Five versions, and a sixth with the rows of the second."""
    inputs = [*(chats(3 + number) for number in range(5)), chats(4)[::-1]]
    return [Store(build(records, BYTES, False, template="plain").url) for records in inputs]


@pytest.fixture
def deploy(built, monkeypatch):
    def make(root, dataset="data", out="models"):
        deployment = Deployment(built, Store(f"{root}/{dataset}"), Store(f"{root}/{out}"))
        monkeypatch.setattr("sft_core.evaluation.evaluator.evaluate", deployment.evaluate)
        return deployment

    return make


@pytest.fixture
def site(deploy, tmp_path):
    return deploy(tmp_path)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def anywhere(deploy, tmp_path, request):
    return deploy(tmp_path if request.param == "local" else request.getfixturevalue("bucket"))
