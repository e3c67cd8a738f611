import gc

import pytest

from npu_strategy import ipc
from tests.ipc import support
from tests.support.peers import Peer, eventually, kept


def _forget_everything():
    kept.clear()
    ipc.revoke_unread()


@pytest.fixture(scope="package")
def _lasting_peer():
    with Peer() as peer:
        yield peer


@pytest.fixture
def peer(_lasting_peer):
    yield _lasting_peer
    _lasting_peer(_forget_everything)


@pytest.fixture(autouse=True)
def _every_message_comes_back():
    yield
    if support.messages_out():
        gc.collect()
        eventually(lambda: support.messages_out() == 0, seconds=10)
