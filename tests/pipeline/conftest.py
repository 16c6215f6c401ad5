import pytest

from sft_core.store.storage import Store


@pytest.fixture(params=["local", "s3"])
def anywhere(night, request):
    """The `night` of the test's own module, with its dataset in a folder and then in a bucket."""
    if request.param == "s3":
        night.store = Store(request.getfixturevalue("bucket"))
    return night
