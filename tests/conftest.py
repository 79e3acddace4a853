import os
import random
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "relaxkit", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("relaxkit")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Of a test marked `sample(n)`, n cases stay quick, and the others become slow."""
    sweeps = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sample")) and not item.get_closest_marker("slow"):
            sweeps[item.function, mark.args[0]].append(item)
    for (_, count), cases in sweeps.items():
        for item in random.Random(0).sample(cases, len(cases))[count:]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _no_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache, nor see what another test compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELAXKIT_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("cache")))
        patch.setenv("RELAXKIT_CACHE_MB", "0")
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Switch the cache on, in an empty folder."""
    monkeypatch.setenv("RELAXKIT_CACHE_DIR", os.fspath(tmp_path / "cache"))
    monkeypatch.delenv("RELAXKIT_CACHE_MB")
    return tmp_path / "cache"
