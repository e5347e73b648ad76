import threading
import types

import pytest

from xla_magic.checkpoint import loaders


@pytest.mark.timeout(30)
def test_a_prefetching_thread_that_has_ended_is_not_waited_for():
    ended = threading.Thread()
    ended.start()
    ended.join()
    ended._ident = threading.get_ident()  # The system has given its id to a thread that is busy.
    prefetcher = types.SimpleNamespace(_threads=[ended])
    assert loaders.Pass._settle(types.SimpleNamespace(_prefetcher=prefetcher)) is None
