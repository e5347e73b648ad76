import pytest

from tests.cells import IMPORTS, PROBLEM, RANKS


@pytest.mark.stacks
def test_a_cell_is_a_notebook_cell_and_a_script(kernel):
    kernel.run(
        "%%xla_spawn -n 2 --gather seen\r\n"
        "from __future__ import annotations\r\n"
        "import argparse, asyncio\r\n"
        "def größe(x: Undefined) -> str: return '字' * x\r\n"
        "%time timed = größe(2)\r\n"
        "!echo shell $rank\r\n"
        "%matplotlib inline\r\n"
        "lines = !echo captured\r\n"
        "assert f'{timed = !s}' == 'timed = 字字'\r\n"
        "waited = await asyncio.sleep(0, 'awaited')\r\n"
        "if __name__ == '__main__':\r\n"
        "    seen = timed, list(lines), waited, vars(argparse.ArgumentParser().parse_args())\r\n"
    )
    assert kernel.value("seen") == [("字字", ["captured"], "awaited", {})] * 2
    assert "Wall time" in kernel.value(f"{RANKS}[1].output")
    assert "shell 1" in kernel.value(f"{RANKS}[1].output")


@pytest.mark.stacks
def test_an_error_under_a_magic_fails_the_cell(kernel):
    (kernel.folder / "script.py").write_text("1 / 0")
    for line in ("%time 1 / 0", "%run script.py"):
        assert "ZeroDivisionError" in kernel.fail(f"%%xla_spawn -n 1\n{line}").error


def test_a_run_sees_the_notebooks_directory_path_environment_and_latest_modules(kernel):
    (kernel.folder / "library").mkdir()
    kernel.run("import os, sys\nsys.path.append(os.path.abspath('library'))")
    for value in "12":
        (kernel.folder / "library/local.py").write_text(f"VALUE = {value}")
        kernel.run(f"os.environ['MINE'] = '{value}'")
        kernel.run(
            "%%xla_spawn -n 1 --out seen --env FLAG='a b'\nimport local\n"
            "seen = local.VALUE, os.environ['MINE'], os.environ['FLAG'], os.getcwd()"
        )
        assert kernel.value("seen") == (int(value), value, "a b", str(kernel.folder))
    kernel.run("del os.environ['MINE'], sys.path[-1]")
    assert kernel.value("'FLAG' in os.environ") is False


def test_nothing_of_one_run_reaches_the_next(kernel):
    for _ in range(3):
        kernel.run(
            "%%xla_spawn -n 2 --gather clean\nimport json\n"
            "clean = not hasattr(json, 'mark')\njson.mark = 1"
        )
        assert kernel.value("clean") == [True, True]


def test_a_file_left_open_is_whole_and_exit_hooks_run(kernel):
    kernel.run(
        "%%xla_spawn -n 1\nimport atexit\nfile = open('left.txt', 'w')\nfile.write('whole')\n"
        "atexit.register(print, 'goodbye')"
    )
    assert (kernel.folder / "left.txt").read_text() == "whole"
    assert kernel.value(f"{RANKS}[0].output") == "goodbye\n"


@pytest.mark.stacks
def test_inspect_finds_the_source_of_notebook_code(kernel):
    kernel.run("class Plain:\n    size = 1\n\ndef earlier():\n    return 'earlier'")
    kernel.run(
        "%%xla_spawn -n 1 --out sources\nimport inspect\nclass Own:\n    pass\n"
        "sources = [inspect.getsource(item) for item in (Plain, earlier, Own)]"
    )
    assert kernel.value("sources") == [
        "class Plain:\n    size = 1\n",
        "def earlier():\n    return 'earlier'\n",
        "class Own:\n    pass\n",
    ]


@pytest.mark.parametrize("method", ["None", "'spawn'"])
def test_loader_workers_use_notebook_classes(kernel, method):
    kernel.run(
        "import torch\nOFFSET = 10\n"
        "class Squares(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, n): return n * n + OFFSET\n"
        "def collate(batch): return sum(batch)"
    )
    kernel.run(
        "%%xla_spawn -n 1 --out sums\nsums = list(torch.utils.data.DataLoader(\n"
        f"    Squares(), 2, num_workers=1, collate_fn=collate, multiprocessing_context={method}))"
    )
    assert kernel.value("sums") == [21, 33]


def test_torch_compile_runs_a_notebook_model(kernel):
    kernel.run(IMPORTS + PROBLEM)
    kernel.run(
        "%%xla_spawn -n 1 --out got\nwith torch.no_grad():\n"
        "    got = torch.compile(model.to(device), backend='openxla')(X.to(device))"
    )
    assert kernel.value("torch.allclose(got, model(X), atol=1e-5)")


def test_a_pasted_script_runs_its_function_on_each_rank(kernel):
    kernel.run(
        "%%xla_spawn -n 3 --gather calls\nimport torch_xla\n"
        "import torch_xla.distributed.xla_multiprocessing as xmp\ncalls = []\n"
        "def main(index, tag): calls.append((index, tag))\n"
        "xmp.spawn(main, args=('a',), nprocs=3, start_method='fork')\n"
        "torch_xla.launch(main, args=('b',))"
    )
    assert kernel.value("calls") == [[(n, "a"), (n, "b")] for n in range(3)]


@pytest.mark.stacks
def test_rich_output_reaches_the_notebook_once(kernel):
    cell = kernel.run(
        "%%xla_spawn -n 2\nimport matplotlib.pyplot as plt, pandas as pd\n"
        "from IPython.display import HTML, display\n"
        "display(HTML(f'<b>from {rank}</b>'))\nplt.plot([1, 2])\npd.DataFrame({'column': [1]})"
    )
    assert "<b>from 0</b>" in cell.html
    assert "<b>from 1</b>" in cell.html
    assert sum("image/png" in bundle for bundle in cell.outputs) == 1
    assert "<th>column</th>" in cell.of_type("execute_result")[0]["data"]["text/html"]


@pytest.mark.parametrize("error", ["ValueError('no repr')", "SystemExit(1)"])
def test_a_last_expression_that_cannot_be_shown_loses_no_result(kernel, error):
    cell = kernel.run(
        f"%%xla_spawn -n 1 --out x\nclass Shy:\n    def __repr__(self): raise {error}\nx = 7\nShy()"
    )
    assert kernel.value("x") == 7
    assert "last expression could not be shown (line 3" in cell.text


def test_the_last_expression_is_found_wherever_it_starts(kernel):
    for body in ("é = 40; (é +\n 2)  # ;", "*[4], 2", "if 0: pass\n'42'"):
        assert "4" in kernel.run(f"%%xla_spawn -n 1\n{body}").outputs[-1]["text/plain"]


def test_a_cell_as_deep_as_python_compiles_runs_and_returns_a_normalised_name(kernel):
    chain = "if n == 0: µ = 0\n" + "".join(f"elif n == {n}: µ = {n}\n" for n in range(1, 600))
    kernel.run("n = 599")
    kernel.run(f"%%xla_spawn -n 1 --out µ\n{chain}")
    assert kernel.value("µ") == 599
