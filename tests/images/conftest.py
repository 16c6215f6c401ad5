from functools import cache

import pytest

from tests.images.vision import mixed_chats, record, save_family


@pytest.fixture(scope="session")
def sees(tmp_path_factory):
    """The folder of a family's tiny model."""
    return cache(lambda name="smolvlm": save_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def mixed(build, sees):
    """A family's dataset of chats with no, one and two images."""

    @cache
    def make(name):
        records = [record(images, *turns) for images, turns in mixed_chats(20)]
        return build(records, sees(name), val_fraction=0.25, max_length=256)

    return make
