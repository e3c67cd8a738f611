import pytest

from npu_strategy import comm


@pytest.fixture(params=["auto", "copy"])
def transport(request):
    """`auto` is HCCL on all four devices, and on fewer until the four have a communicator."""
    with comm.transport(request.param):
        yield request.param
