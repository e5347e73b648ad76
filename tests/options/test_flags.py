import os
import re
from types import SimpleNamespace

import pytest

import xla_magic
from tests.kernel import ROOT
from xla_magic import UsageError
from xla_magic.ipython.magics import XlaMagics, complete
from xla_magic.options.flags import FLAGS, Options
from xla_magic.options.parsing import from_arguments
from xla_magic.options.parsing import from_line as parse
from xla_magic.options.value_types import Each

NOTEBOOK = {"n": 8, "names": ["a", "b"], "text": "x; rm -rf $HOME --keep", "folds": (0, 1)}


@pytest.mark.parametrize(
    "line",
    [
        "--nprocs 8",
        "--nprocs=8",
        "-n 8",
        "-n8",
        "-n=8",
        "--nprocs $n",
        "-n {2 * 4}",
        " -n\t8  # it's all",
    ],
)
def test_the_ways_to_type_nprocs(line):
    assert parse(line, NOTEBOOK) == Options(nprocs=8)


@pytest.mark.parametrize(
    "line",
    [
        "--out a,b",
        "--out a b",
        "--out a, b",
        "--out a --out b",
        "--out=a,b,",
        "--out 'a, b'",
        "--out $names",
    ],
)
def test_the_ways_to_list_names(line):
    assert parse(line, NOTEBOOK).out == ("a", "b")


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("--env A=1 --env B=2", {"A": "1", "B": "2"}),
        ("--env A='two words' B=", {"A": "two words", "B": ""}),
        ("--env=A=--flag=1#2", {"A": "--flag=1#2"}),
        ("--env A=$$n{{n}}", {"A": "$n{n}"}),
        ("--env A=$PATH:bin", {"A": f"{os.environ['PATH']}:bin"}),
        ("--env A=$text", {"A": NOTEBOOK["text"]}),
        ("""--env A='{"$n": 1}'""", {"A": '{"$n": 1}'}),
    ],
)
def test_env_values_stay_text(line, env):
    assert parse(line, NOTEBOOK) == Options(env=env)


@pytest.mark.parametrize(
    "text",
    [
        "k=range(2)",
        "k=[0, 1]",
        "k=0,1",
        "k=folds",
        "k=$folds",
        "k={folds}",
        '"k=range(0, 2)"',
        "k = folds",
    ],
)
def test_the_ways_to_type_each(text):
    assert parse(f"--each {text} -n 2", NOTEBOOK) == Options(nprocs=2, each=Each("k", (0, 1)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("8", "Did you mean --nprocs 8?"),
        ("—nprocs 8", "Did you mean --nprocs?"),
        ("--nprocs", "needs a value"),
        ("-n 2.5", "whole number"),
        ("-n 2 -n 4", "given twice"),
        ("-n 2 2", "takes one value"),
        ("--hosts local --hosts a", "given twice"),
        ("--verify --verify 4", "given twice"),
        ("-n $missing", "NameError"),
        ("--keep yes", "takes no value"),
        ("--out a.b", "variable names"),
        ("--out a --gather a", "both"),
        ("--in a --skip a", "both --in and --skip"),
        ("--resume", "xla_magic.Checkpoint"),
        ("--parallel", "drop --parallel"),
        ("--keep-going", "drop --keep-going"),
        ("--name 123", "not digits alone"),
        ("--ignore nosync", "no-sync?"),
        ("--each k", "NAME=ITERABLE"),
        ("--each k=[1] --each k=[2]", "k=... is given twice"),
        ("--each a=range(200) --each b=range(200)", "grid of 40,000 items"),
        ("--env =1", "cannot set ''"),
        ("--env A", "KEY=VALUE"),
        ("--env A='open", "closing"),
        ("--timeout nan", "number of seconds"),
        ("--display fancy", "auto, widget, html, text or none"),
        ("--each k=5", "a list or a range"),
        ("--each k=[]", "no items"),
        ("--each k=iter(int, 1)", "over 10,000"),
        ("--each rank=[1]", "each rank is given"),
        ("--ranks 0", "needs --keep"),
        ("--keep --ranks 3-1", "0,2-3"),
        ("--keep --each k=[1]", "fresh ranks"),
        ("--keep --retries 1", "fresh ranks"),
        ("--debug --background", "no input box"),
        ("--spmd --backend torch", "--backend xla"),
    ],
)
def test_a_bad_line_is_refused_with_the_reason(line, message):
    with pytest.raises(UsageError) as refusal:
        parse(line, NOTEBOOK)
    assert message in str(refusal.value)


def test_a_flag_that_is_repeated_alike_counts_once():
    assert parse("--hosts a --keep --hosts a --keep", NOTEBOOK) == Options(hosts="a", keep=True)


def test_a_line_magic_refuses_two_values_for_one_flag():
    magics = XlaMagics(None)
    magics.shell = SimpleNamespace(user_ns={})
    with pytest.raises(UsageError, match="--rank is given twice"):
        magics.magics["line"]["xla_logs"]("--rank 0 --rank 1")


@pytest.mark.parametrize("typed", ["µ", "μ"])
def test_a_name_is_normalised_as_python_does_it(typed):
    options = parse(f"--out {typed} --gather ﬁt --each {typed}2=[1]", NOTEBOOK)
    assert (options.out, options.gather, options.each.name) == (("μ",), ("fit",), "μ2")


def test_every_flag_has_help_completion_an_option_of_spawn_and_a_line_in_the_reference():
    event = SimpleNamespace(text_until_cursor="%%xla_spawn --", symbol="--", command="%%xla_spawn")
    offered = complete(SimpleNamespace(user_ns={}, user_ns_hidden={}), event)
    reference = (ROOT / "docs/reference/commands.md").read_text()
    for name, option in FLAGS.items():
        assert f"--{name}" in offered
        assert f"--{name} " in XlaMagics.xla_spawn.__doc__
        assert f"--{name} " in xla_magic.spawn.__doc__
        assert re.search(rf"`--{name}\b", reference)
        assert from_arguments({option: None}) == Options()


def test_a_list_may_be_given_to_spawn_as_any_iterable():
    options = from_arguments({"track": iter(["wandb"]), "out": iter(["a"]), "put": iter(["b,c"])})
    assert (options.track, options.out, options.put) == (("wandb",), ("a",), ("b,c",))


def test_verify_takes_a_count_of_steps_or_none():
    lines = ["", "--verify", "--verify 5", "--verify $n -n 2"]
    assert [parse(line, NOTEBOOK).verify for line in lines] == [0, 3, 5, 8]
    values = [True, False, 5]
    assert [from_arguments({"verify": value}).verify for value in values] == [3, 0, 5]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("0", "1 or more"),
        ("many", "1 or more"),
        ("--keep", "cannot be combined with --keep"),
        ("--each x=[1]", "cannot be combined with --each"),
        ("--background", "cannot be combined with --background"),
        ("--detach", "cannot be combined with --detach"),
    ],
)
def test_verify_is_refused_with_the_reason(rest, message):
    with pytest.raises(UsageError, match=message):
        parse(f"--verify {rest}", NOTEBOOK)
