import pytest

from xla_magic.worker.hooks import Hook, Hooks

CALLS = ("job_started", "cell_started", "stepped", "cell_ended", "job_ended")
RECORD = f"""
from xla_magic.worker import context, hooks
class Record(hooks.Hook): pass
calls = []
for name in {CALLS}:
    setattr(Record, name, lambda self, *given, name=name: calls.append(name))
context.current().hooks._by_class[Record] = Record(None)
"""


class Broken(Hook):
    def job_ended(self, error):
        raise KeyError("a secret")


class Counter(Hook):
    steps = ends = 0

    def stepped(self):
        self.steps += 1

    def job_ended(self, error):
        self.ends += 1


def test_steps_count_only_within_a_cell_and_a_job_ends_once():
    hooks = Hooks([Counter(None)], pytest.fail)
    hooks.call_in_cell("stepped")
    hooks.cell_started({}, None)
    hooks.call_in_cell("stepped")
    hooks.cell_ended()
    hooks.call_in_cell("stepped")
    hooks.job_ended(None)
    hooks.job_ended(ValueError())
    assert (hooks.find(Counter).steps, hooks.find(Counter).ends) == (1, 1)


def test_a_hook_that_fails_after_the_cell_is_named_and_the_others_still_run():
    warnings = []
    hooks = Hooks([Broken(None), Counter(None)], warnings.append)
    hooks.cell_started({}, None)
    hooks.job_ended(None)
    assert warnings == ["xla_magic's Broken raised KeyError. The cell's results are not affected."]
    assert hooks.find(Counter).ends == 1


def test_a_real_rank_calls_its_hooks_in_order(kernel):
    kernel.run(f"%%xla_spawn -n 1 --keep{RECORD}")
    cell = kernel.start(
        "%%xla_spawn --keep\nimport time, torch_xla\ntorch_xla.sync()\nopen('in', 'w').close()\ntime.sleep(600)"
    )
    kernel.wait_for("in")
    kernel.interrupt()
    kernel.finish(cell)
    kernel.run("%%xla_spawn --keep --out seen\nseen = calls[2:7]")
    assert kernel.value("seen") == list(CALLS)
