import itertools
import sys

import pytest

from xla_magic.state.code.cell_module import generate, leading_environment
from xla_magic.state.code.facts import of_code
from xla_magic.state.code.names import analyse


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("a = 1\nb = a", ""),
        ("a = f(a)", "a f"),
        ("a += 1", "a"),
        ("if c:\n    a = 1\nb = a", "a c"),
        ("if c:\n    a = 1\nelse:\n    a = 2\nb = a", "c"),
        ("for a in b:\n    c = a\nd = c", "b c"),
        ("[a * k for a in b if c]", "b c k"),
        ("def f(x=d):\n    return lambda: x + g", "d g"),
        ("def f():\n    return a\na = 1\nf()", ""),
        ("def f():\n    return a\nf()\na = 1", "a"),
        ("@wrap\nclass A(B):\n    x = y\n    z = x", "wrap B y __name__"),
        ("f'{a:{w}}'", "a w"),
        ("try:\n    a = f()\nexcept E as e:\n    g(a, e)", "f E g a"),
        ("del a", "a"),
        ("with c as a:\n    b = a", "c"),
        ("match v:\n    case [a, *b]:\n        f(a, b)", "v f"),
        ("%time a = f(b)\nc = a", "get_ipython f b"),
        ("!echo $a {b + 1}", "get_ipython a b"),
        ("a = await f()", "f"),
    ],
)
def test_a_name_is_needed_if_it_may_be_read_before_it_is_set(body, needed):
    reads = analyse(generate(body).source).reads
    assert reads.keys() - {"__name__"} == set(needed.split()) - {"__name__"}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="There is no `type` statement.")
def test_a_type_parameter_does_not_hide_the_notebooks_variable():
    assert "T" in analyse("type Pair[T] = tuple[T, T]\nsteps = range(T)").reads


def test_magics_and_line_endings_leave_every_statement_on_its_line():
    module = generate("\r\n!echo a \\\r\n  b\r\n%time é = 1\r\nlast = 1\r\n")
    assert [statement.lineno for statement in module.tree.body] == [3, 5, 6]


def test_only_variables_set_among_the_imports_count_as_leading():
    body = "import os\nos.environ['A'] = '1'\nimport torch\nf()\nos.environ['B'] = '2'"
    assert leading_environment(generate(body).tree) == {"A": "1"}


def analysis_steps(source):
    """Counted in calls, which unlike seconds are the same on every machine."""
    of_code.cache_clear()
    steps = itertools.count()
    sys.setprofile(lambda *_: next(steps))
    try:
        analyse(source)
    finally:
        sys.setprofile(None)
    return next(steps)


@pytest.mark.parametrize(
    "program",
    [
        lambda n: "".join(f"def f{a}(): return {', '.join(f'f{(a + b) % n}' for b in range(10))}\n" for a in range(n)) + "f0()",
        lambda n: "".join(f"def f{a}(): return f{a - 1}() + g{a}\nv{a} = f{a}()\n" for a in range(n)),
        lambda n: "if x: y = 0\n" + "".join(f"elif x{a}: y = v{a}\n" for a in range(n)),
        lambda n: "y = " + " + ".join(f"v{a}" for a in range(n)),
        lambda n: "y = x" + "".join(f".step(v{a})" for a in range(n // 2)),
        lambda n: "".join(f"try: v{a} = f()\nexcept E: v{a} = 0\nfinally: g(v{a})\n" for a in range(n)),
    ],
    ids=["mutual functions", "a chain of calls", "elifs", "a long sum", "methods", "try"],
)  # fmt: skip
def test_the_analysis_grows_with_the_length_of_the_cell(program):
    assert analysis_steps(program(600)) < 5 * analysis_steps(program(150))


def test_functions_that_mention_each_other_need_what_any_of_them_reads():
    cycle = "".join(f"def f{n}(): return f{(n + 1) % 10}, g{n}\n" for n in range(10))
    assert analyse(f"{cycle}g3 = 1\nf0()").reads.keys() == {f"g{n}" for n in range(10) if n != 3}
