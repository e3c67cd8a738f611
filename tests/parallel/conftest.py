import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _end_the_threads():
    """A traceback may keep a DataParallel, and so its threads, alive until a collection."""
    yield
    gc.collect()
