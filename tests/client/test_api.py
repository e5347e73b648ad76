import os
import subprocess
import sys

import pytest

import xla_magic
from tests.conftest import require_xla

SCRIPT = """
import sys, xla_magic

SCALE = 10
def work(rank, offset):
    print('working', rank)
    return rank * SCALE + offset + globals().get('fold', 0)

def count(rank):
    global calls
    calls += 1
    return calls

assert xla_magic.spawn(work, (1,), 3) == [1, 11, 21]
assert xla_magic.spawn(work, [0], each={'fold': [1, 2]}, display='none') == [[1, 11], [2, 12]]
run = xla_magic.spawn(work, (0,), background=True, env={'A': 1})
assert (run.wait(), run.state, run.ranks[1].output) == ([0, 10], 'succeeded', 'working 1\\n')
calls = 0
assert [xla_magic.spawn(count, keep=True) for _ in range(2)] == [[1, 1], [2, 2]]
assert xla_magic.spawn(count, keep=True, ranks=1, out='calls') == [3] and calls == 3
assert xla_magic.spawn(lambda _: (sys.argv, __file__), nprocs=1) == [(sys.argv, __file__)]
assert len(xla_magic.runs()) == 7 and 'IPython' not in sys.modules
xla_magic.spawn(lambda rank: 1 / rank)
"""


def run_script(text, folder, **env):
    (folder / "script.py").write_text(text)
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("portable", ["0", "1"], ids=["linux", "portable"])
@pytest.mark.slow
def test_a_plain_script_spawns_without_ipython(tmp_path, portable):
    require_xla()
    done = run_script(SCRIPT, tmp_path, XLA_MAGIC_PORTABLE=portable)
    assert "[2] working 2" in done.stdout
    assert "SpawnError: rank 0 raised ZeroDivisionError" in done.stderr, done.stderr
    assert f"script.py, line {SCRIPT.count(chr(10))}, in <lambda>" in done.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xla_magic.spawn(3), "takes a function"),
        (lambda: xla_magic.spawn(print, "ab"), "args=(x,)"),
        (lambda: xla_magic.spawn(print, nprocs=True), "whole number"),
        (lambda: xla_magic.spawn(print, timeuot=1), "Did you mean timeout?"),
        (lambda: xla_magic.spawn(print, env=["A=1"]), "cannot use env"),
        (lambda: xla_magic.spawn(print, each={}), "names with their items"),
        (lambda: xla_magic.spawn(print, put="../up"), "inside the notebook's directory"),
        (lambda: xla_magic.spawn(print, hosts="-oProxyCommand=x"), "not a host name"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(xla_magic.UsageError) as refusal:
        call()
    assert message in str(refusal.value)


def test_outside_a_rank_log_and_attempt_do_no_harm():
    assert (xla_magic.log(loss=1.5), xla_magic.attempt()) == (None, 1)


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(xla_magic.UsageError, match="WSL"):
        xla_magic.load_ipython_extension(None)
