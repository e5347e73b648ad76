"""What is refused, and what is warned of, before any rank starts."""

import sys

import pytest

from xla_magic.checks import launch_checks
from xla_magic.errors import UsageError
from xla_magic.options import parsing
from xla_magic.state.code import cell_module, facts
from xla_magic.state.code.program import Program


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--detach --out x", "XLA_MAGIC_STORE_RESULTS is 0"),
        ("--track wandb", "%pip install wandb"),
        ("--each CFG.rat=[1]", "no `rat` there. Did you mean rate?"),
        ("--each table.rat=[1]", "no `rat` there. Did you mean rate?"),
        ("--each CGF.rate=[1]", "no `CGF` there. Did you mean CFG?"),
        ("--each items.rate=[1]", "no `items` there"),
    ],
)
def test_a_run_that_cannot_work_is_refused(monkeypatch, line, message):
    namespace = {"CFG": type("CFG", (), {"rate": 1}), "table": {"rate": 1}}
    program = Program(namespace, cell_module.generate("x = 1"))
    options = parsing.from_line(line, namespace)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError) as refusal:
        launch_checks.check_inputs(program, options, {"XLA_MAGIC_STORE_RESULTS": "0"})
    assert message in str(refusal.value)


def rows():
    yield 1


@pytest.mark.parametrize(
    ("value", "what"),
    [
        ("open('log', 'w')", "an open file"),
        ("open('log', 'a')", "an open file"),
        ("rows()", "a generator"),
        ("open('log', 'r')", None),
        ("open('log', 'w+')", None),
        ("list(rows())", None),
    ],
)
def test_a_result_that_cannot_be_pickled_is_named(value, what):
    tree = facts.parsed(f"x = {value}")
    warning = launch_checks._check_last_statement(tree, "--out", "x", {"rows": rows})
    if what:
        assert f"line 1 makes it {what}" in warning.text
    else:
        assert warning is None
