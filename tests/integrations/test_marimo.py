"""spawn() in marimo, which has no magics, and runs its cells without IPython."""

import os
import subprocess
import sys

import nbformat
import pytest

from tests.conftest import require_xla

NOTEBOOK = """
import marimo

app = marimo.App()

@app.cell
def _():
    import torch
    import xla_magic
    return torch, xla_magic

@app.cell
def _(torch):
    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2
    model = Net(1, 1)
    return Net, model

@app.cell
def _(model):
    _offset = 1  # marimo renames a cell's private variables.
    def train(rank):
        import torch_xla.core.xla_model as xm
        print("hello from", rank)
        model.to("xla").bias.data.fill_(xm.mesh_reduce("total", rank + _offset, sum))
        return model
    return (train,)

@app.cell
def _(Net, torch, train, xla_magic):
    models = xla_magic.spawn(train, nprocs=2)
    print([(type(net) is Net, net(torch.zeros(1)).item()) for net in models])
    return (models,)

@app.cell
def _(models, xla_magic):
    def fail(rank):
        return len(models) / rank
    xla_magic.spawn(fail, nprocs=2)
"""


@pytest.mark.slow
def test_a_marimo_notebook_gets_results_output_and_errors(tmp_path):
    require_xla()
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    command = [
        "-m",
        "marimo",
        "export",
        "ipynb",
        "--include-outputs",
        "notebook.py",
        "-o",
        "ran.ipynb",
    ]
    own_folders = {f"XDG_{name}_HOME": str(tmp_path) for name in ("CACHE", "CONFIG", "STATE")}
    subprocess.run([sys.executable, *command], cwd=tmp_path, env=os.environ | own_folders)
    *_, trained, failed = nbformat.read(tmp_path / "ran.ipynb", 4).cells
    printed = "".join(output.get("text", "") for output in trained.outputs)
    assert "[1] hello from 1" in printed
    assert "[(True, 6.0), (True, 6.0)]" in printed
    error = failed.outputs[-1]
    assert error.ename == "SpawnError"
    assert "rank 0 raised ZeroDivisionError" in error.evalue
    assert "return len(models) / rank" in error.evalue
