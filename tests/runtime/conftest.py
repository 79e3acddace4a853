import pytest

from tests.runtime import models


@pytest.fixture(scope="session")
def model():
    return models.compiled_encoder()


@pytest.fixture(scope="session")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "encoder.rkx"
    model.save(path)
    return path
