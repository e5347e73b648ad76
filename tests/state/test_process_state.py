"""The notebook's state that is in no variable."""

import pytest

from xla_magic.integrations import registry
from xla_magic.integrations.integration import LibrarySetting
from xla_magic.state import process_state


@pytest.fixture(autouse=True)
def _as_it_was():
    state = process_state.capture()
    yield
    gone = process_state.capture().keys() - state.keys()
    process_state.restore(dict.fromkeys(gone) | state)


def seen_in_a_rank(notebook, expression, undo):
    """The ranks share this process, so the notebook's change is undone once it has been packed."""
    restore = process_state.restore

    def undo_and_restore(state):
        if "directory" not in state:
            exec(undo, notebook.namespace)
        restore(state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process_state, "restore", undo_and_restore)
        warnings = notebook.run(f"%%xla_spawn --out seen\nseen = {expression}")
    return notebook.value("seen"), warnings


def test_deterministic_algorithms_arrive(notebook):
    notebook.run("import torch\ntorch.use_deterministic_algorithms(True, warn_only=True)")
    look = "torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()"
    undo = "torch.use_deterministic_algorithms(False)"
    assert seen_in_a_rank(notebook, look, undo) == ((True, True), [])


def test_a_filter_for_the_notebooks_own_warning_arrives(notebook):
    notebook.run("""
import warnings
class Slow(Warning): pass
warnings.simplefilter("error", Slow)
def raises():
    try: warnings.warn("slow", Slow)
    except Slow: return True
""")
    assert seen_in_a_rank(notebook, "raises()", "warnings.resetwarnings()") == (True, [])


def test_a_logger_that_was_made_directly_keeps_its_handler(notebook):
    notebook.run("""
import io, logging
text, log = io.StringIO(), logging.Logger("direct")
log.addHandler(logging.StreamHandler(text))
""")
    notebook.run("%%xla_spawn --out seen\nlog.warning('hello')\nseen = text.getvalue()")
    assert notebook.value("seen, text.getvalue()") == ("hello\n", "")


def test_a_librarys_handler_arrives_as_a_plain_one(notebook):
    notebook.run("""
import logging, sys, torch._logging._internal as library, _pytest.logging
handler = _pytest.logging.LogCaptureHandler()
handler.setFormatter(library.TorchLogsFormatter())
logging.getLogger("mine").addHandler(handler)
""")
    look = "[(type(h).__name__, h.formatter) for h in logging.getLogger('mine').handlers]"
    undo = "logging.getLogger('mine').handlers.clear()"
    assert seen_in_a_rank(notebook, look, undo) == ([("StreamHandler", None)], [])


def test_a_set_up_that_cannot_be_pickled_costs_a_warning_and_no_other(notebook):
    notebook.run("""
import logging, threading
class Locked(logging.Handler):
    def __init__(self): super().__init__(); self.other_lock = threading.Lock()
logging.getLogger("locked").addHandler(Locked())
logging.getLogger("mine").setLevel(5)
""")
    undo = "logging.getLogger('mine').setLevel(0)"
    level, (warning,) = seen_in_a_rank(notebook, "logging.getLogger('mine').level", undo)
    assert level == 5
    assert "set-up of logger locked cannot be pickled" in warning


def test_a_setting_that_a_library_refuses_gives_a_warning(monkeypatch):
    def refuse(module, value):
        raise ValueError("no such mode")

    with monkeypatch.context() as patch:
        patch.setitem(registry.SETTINGS, "mode", LibrarySetting("sys", str, refuse))
        with pytest.warns(UserWarning, match=r"sys did not reach the rank\. ValueError: no such"):
            process_state.restore({"mode": 1})
