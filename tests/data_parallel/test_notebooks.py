"""Each notebook runs unchanged in an ordinary cell and with the flag, and the two must agree."""

import os
import re

import pandas as pd
import pytest
import torch

from tests.data_parallel.notebooks import IMPORTS, NOTEBOOKS

DEVICES = 8
MOST_GRAPHS = {"images": 6}
"""It also evaluates, and computes a metric. The others have three at most."""
GATHERS = {"contrastive": 4, "inference": 1}
"""Each row meets all others in the first. The second's last scores do not divide evenly."""
WEIGHTS = "torch.save([part.state_dict() for part in [{}]], 'weights.pt')"


def numbers(printed):
    lines = [line for line in printed.splitlines() if re.search(r"\d\.\d{5}\b", line)]
    return [float(number) for line in lines for number in re.findall(r"-?\d+\.\d{5}", line)]


def take_files(folder):
    files = {}
    for path in [*folder.glob("*.pt"), *folder.glob("*.csv")]:
        if path.suffix == ".csv":
            files[path.name] = torch.tensor(pd.read_csv(path).to_numpy())
        else:
            assert b"xla" not in path.read_bytes().partition(b"byteorder")[0]
            files[path.name] = torch.load(path)
        path.unlink()
    return files


def operations(graphs, kinds):
    """Give the dimensions of each such operation's result, in the graphs that a device runs."""
    pattern = rf"= f32\[([\d,]*)\]\S* (?:{kinds})\("
    return [shape.split(",") for graph in graphs for shape in re.findall(pattern, graph)]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_for_one_gpu_gives_the_same_results_on_all_devices(frameworks, tmp_path, name):
    notebook = NOTEBOOKS[name]
    frameworks.run(IMPORTS + notebook.setup)
    ordinary = frameworks.run(notebook.cell)
    frameworks.run(WEIGHTS.format(notebook.models))
    expected = take_files(tmp_path)

    frameworks.run(IMPORTS + notebook.setup)
    dump = f"XLA_FLAGS='{os.environ['XLA_FLAGS']} --xla_dump_to=graphs'"
    flags = f"--data-parallel -n {DEVICES} --out {notebook.models} --env {dump}"
    spawned = frameworks.run(f"%%xla_spawn {flags}{notebook.cell}")
    frameworks.run(WEIGHTS.format(notebook.models))

    torch.testing.assert_close(take_files(tmp_path), expected, atol=1e-4, rtol=0)
    assert numbers(ordinary.printed)
    assert numbers(spawned.text) == pytest.approx(numbers(ordinary.printed), abs=1e-4)
    assert not re.search("^Warning|GSPMD", spawned.text, re.MULTILINE), spawned.text
    share = notebook.batch // DEVICES
    assert f"Each of {DEVICES} devices gets {share} of a batch's 24 rows" in spawned.text

    graphs = [path.read_text() for path in tmp_path.glob("graphs/*after_optimizations.txt")]
    products = operations(graphs, "dot|convolution")
    gathered = operations(graphs, "all-gather|all-to-all|collective-permute")
    whole = {str(notebook.batch), str(notebook.batch * 7)}  # A text has seven tokens.
    assert products
    assert not [shape for shape in products if shape[0] in whole]
    assert len(gathered) <= GATHERS.get(name, 0), gathered
    assert len(graphs) <= MOST_GRAPHS.get(name, 3)
