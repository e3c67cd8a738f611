import pytest

from npu_strategy import _C, comm
from tests.support.ordering import open_devices


@pytest.fixture(autouse=True)
def _no_communicators():
    open_devices()
    _C.release_communicators()


@pytest.fixture(params=["hccl", "copy"])
def transport(request):
    with comm.transport(request.param):
        yield request.param
