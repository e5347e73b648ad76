import os
import subprocess

import pytest

from tests.conftest import require
from tests.kernel import ROOT
from tests.slow_cells import ADVISED, CASES, HEALTHY, SETUP, START, STEP, TEXT_TRAINER

# With HEALTHY, these follow the fix for each kind of cause.
FOLLOWED = [
    "a slow data set",
    "a baked number",
    "a changing path",
    "no sync",
    "a fallback",
    "work on the host",
    "a slow rank",
]
# Advice about waiting goes by shares of the run's time, which a busy machine stretches unevenly.
# Linux counts how long a thread has run, and how long it was kept waiting for a core.
LOAD = """
def ran_and_queued():
    with open('/proc/self/schedstat') as file:
        return [int(nanoseconds) / 1e9 for nanoseconds in file.read().split()[:2]]
def slowdown():
    ran, queued = ran_and_queued()
    return 1 + queued / max(ran, 0.02)
"""
SHORT = "LENGTH = 32"  # Only the benchmark needs a read to take long.
WAITS = ("input", "host", "slow rank")


def stretched(code):
    """Make each planted sleep grow as the rank's computing does, so that it keeps its share."""
    return code.replace("time.sleep(", "time.sleep(slowdown() * ")


@pytest.mark.parametrize("name", CASES)
def test_the_planted_cause_is_the_first_advice(kernel, name):
    kernel.run(stretched(SETUP) + LOAD + SHORT)
    kernel.run(stretched(CASES[name].cell()))
    advised = kernel.value(ADVISED)
    assert advised[0][:2] == (f"line {CASES[name].line}", CASES[name].kind), advised
    parts, whole = kernel.value(
        "(r := xla_magic.last_run().ranks[0]).pulse.times, r.profiled.seconds"
    )
    assert sum(parts.values()) == pytest.approx(whole, abs=0.01)
    if name in FOLLOWED:
        kind = CASES[name].kind
        avoidable = (
            f"sum(f.seconds for f in xla_magic.last_run().profile if f.fix and f.kind == {kind!r})"
        )
        before = kernel.value(avoidable)
        kernel.run(SETUP)
        kernel.run(CASES[name].cell(is_slow=False))
        assert kernel.value(avoidable) < before * 0.7


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_cell_gets_no_advice(kernel, name):
    """Advice about a wait needs half a second, so an idle machine can excuse none."""
    kernel.run(SETUP + LOAD + SHORT)
    cell = HEALTHY[name].replace("\n", " --gather queued\n", 1)
    text = kernel.run(f"{cell}\nqueued = ran_and_queued()[1]").text
    queued = max(kernel.value("queued"))
    excused = text.count("[slow]") if queued > 0.5 else 0
    assert text.count("Warning") == excused, text
    advised = kernel.value("[(f.kind, f.seconds) for f in xla_magic.last_run().profile if f.fix]")
    assert all(kind in WAITS and seconds < queued for kind, seconds in advised), advised
    assert advised or "Nothing avoidable" in kernel.run("%xla_profile").text


def test_time_in_an_optimizer_is_not_taken_for_preparing_data(kernel):
    kernel.run("""%%xla_spawn -n 1 --backend torch
import time, torch
weights = [torch.zeros(1, requires_grad=True) for _ in range(500)]
optimizer = torch.optim.Adam(weights)
sum(weights).backward()
end = time.monotonic() + 1.5
while time.monotonic() < end:
    optimizer.step()""")
    text = kernel.run("%xla_profile").text
    assert "in the model or its optimizer" in text and "at line 8. If that loads" not in text


def test_a_trainer_is_told_what_it_can_set(frameworks):
    frameworks.run(SETUP + TEXT_TRAINER)
    cell = "%%xla_spawn -n 1\ntrain({})"
    fixes = "[finding.fix for finding in xla_magic.last_run().profile if finding.fix]"
    frameworks.run(cell.format(""))
    assert "a data_collator that pads, with pad_to_multiple_of=128" in frameworks.value(fixes)[0]
    frameworks.run(cell.format("pad_to_multiple_of=128, dataloader_drop_last=True"))
    assert frameworks.value(fixes) == []


def test_a_short_last_batch_and_a_read_in_an_earlier_cell_are_told_apart(kernel):
    kernel.run(SETUP + "def is_good(loss):\n    return bool(loss < 1)")
    kernel.run(f"""%%xla_spawn -n 1 --name named{START}for batch in MpDeviceLoader(DataLoader(Rows(), 10), device):
    loss = model(**batch)['loss']
    is_good(loss)
    finish(loss, optimizer)""")
    kernel.run("%%xla_spawn -n 1\npass")
    text = kernel.run("%xla_profile -2").text
    assert "input 'x' was [10, 1, 16] and is now [4, 1, 16]" in text and "drop_last=True" in text
    assert "return bool(loss < 1)" in text and "cuts the step's graph, once a step" in text


def test_a_slow_run_says_so_once_while_it_is_going(kernel):
    kernel.run(SETUP)
    kernel.run("""import unittest.mock
sooner = unittest.mock.patch('xla_magic.controller.attempt.rank_tracker._SECONDS_BEFORE_ADVICE', 1)
sooner.start()""")
    try:
        kernel.run("""%%xla_spawn -n 1 --background
while not os.path.exists('go'):
    list(DataLoader(Rows(0.01), 4))""")
        kernel.run("run = xla_magic.last_run()\nwhile not run.notices: time.sleep(0.1)")
    finally:
        kernel.run("sooner.stop()")
    # It goes on until the next profile has come, which must not bring the warning again.
    kernel.run("""warned = run.ranks[0].profiled
while run.ranks[0].profiled is warned: time.sleep(0.1)""")
    assert "time.sleep(self.pause)" in kernel.run("%xla_profile").text
    (kernel.folder / "go").touch()
    assert kernel.run("%xla_wait").text.count("is avoidable (line 3") == 1


def test_xprof_reads_a_trace(kernel):
    xprof = os.environ.get("XLA_MAGIC_XPROF", ROOT / ".venv-xprof/bin/python")
    require(os.path.exists(xprof), "needs xprof in .venv-xprof")
    kernel.run(SETUP)
    assert (
        "xprof --logdir"
        in kernel.run(f"%%xla_spawn -n 2 --trace{START}for _ in range(12):\n{STEP}").text
    )
    (path,) = kernel.folder.rglob("*.xplane.pb")
    code = f"from xprof.convert import raw_to_tool_data as r; print(r.xspace_to_tool_data([{str(path)!r}], 'trace_viewer', {{}})[0])"
    shown = subprocess.check_output(
        ["unshare", "--map-root-user", "--net", xprof, "-c", code], text=True
    )
    assert "Execute" in shown
    assert (
        "torch.profiler"
        in kernel.fail("%%xla_spawn --backend torch --trace\npass", "UsageError").error
    )


def test_an_out_of_memory_error_is_cut_to_what_matters(kernel):
    """The text has the layout of libtpu's in public bug reports."""
    tensor = '  {}. Size: {}\n     Operator: op_name="a"\n     Shape: {}{{1,0:T(8,128)}}\n     Unpadded size: 1.00G\n\n'
    text = (
        "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
        "Used 21.50G of 15.75G hbm. Exceeded hbm capacity by 5.75G.\n\n  Largest program allocations in hbm:\n\n"
    ) + "".join(tensor.format(n, f"{9 - n}.00G", f"f32[{n},4096]") for n in range(1, 9))
    error = kernel.fail(f"%%xla_spawn -n 1\nraise RuntimeError({text!r})").error
    assert "needs 21.50 GiB, and the chip has 15.75 GiB" in error and "smaller batch" in error
    assert "f32[1,4096] (8.00 GiB), f32[2,4096] (7.00 GiB)" in error and len(error.splitlines()) < 8


@pytest.mark.parametrize(("steps", "text"), [(1, "recorded nothing"), (5, "xprof --logdir")])
def test_a_short_cell_gets_what_there_is_of_a_trace(kernel, steps, text):
    kernel.run(SETUP)
    assert (
        text in kernel.run(f"%%xla_spawn -n 1 --trace{START}for _ in range({steps}):\n{STEP}").text
    )
