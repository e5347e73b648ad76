"""What commit 4dac51f stored opens whole. make.py wrote these files with that commit."""

import json
import pickletools
import shutil
import subprocess
import sys

import pytest

from tests.cells import TORCH
from tests.export.conftest import export  # noqa: F401
from tests.kernel import ROOT
from tests.released.make import CELLS
from xla_magic import stable
from xla_magic.state.pickle.buffers import PickleBuffers

STORED = ROOT / "tests/released/4dac51f"
RECORD = json.loads((STORED / "notebook.json").read_text())
AWKWARD = """(
    own['mode'].name, own['dotted'].a, own['made'].kind, own['double'](2), own['show'](1), own['show'](''),
    own['logs'](), str(own['device']), own['tensor'].tolist(), own['trained'].grad.tolist(),
    type(own['error']) is xla_magic.UsageError, own['generator'].initial_seed(),
    own['script'](torch.ones(())).item(), list(own['normed'].parametrizations), np.shares_memory(view[0], whole[0]),
)"""


@pytest.fixture
def notebook_of_then(kernel):
    """A kernel in a copy of that notebook's directory, which has run its first cell."""
    shutil.copytree(STORED, kernel.folder, dirs_exist_ok=True)
    (kernel.folder / ".xla_magic").mkdir()
    (kernel.folder / "runs").rename(kernel.folder / ".xla_magic/runs")
    subprocess.run(["chmod", "-R", "go-w", kernel.folder], check=True)
    kernel.run(RECORD["cells"]["setup"])
    return kernel


def now_and_then(kernel, name):
    return json.loads(json.dumps(kernel.value(RECORD["looks"][name]))), RECORD["values"][name]


def test_stored_results_come_back_as_the_notebooks_classes(notebook_of_then):
    kernel = notebook_of_then
    assert "2 of 2 items" in kernel.run("%xla_recover results").text
    now, then = now_and_then(kernel, "results")
    assert now == then
    assert kernel.value("type(model[1]) is Net, type(score[1][1]) is Score") == (True, True)
    assert kernel.value("optimizer[1].param_groups[0]['params'][0] is model[1].hidden.weight")
    assert kernel.value("len(xla_magic.runs()[0].history())") == 6


@pytest.mark.skipif(RECORD["python"] != [*sys.version_info[:2]], reason="it holds compiled code")
def test_what_a_cell_defined_comes_back(notebook_of_then):
    notebook_of_then.run("%xla_recover awkward\n(own,) = awkward")
    assert notebook_of_then.value(AWKWARD) == (
        *("FAST", 1, "Made", 4, "int", "any", None, "cpu", [1, 1], [1, 1]),
        *(True, 3, -1, ["weight"], True),
    )


def test_a_detached_run_is_joined(notebook_of_then):
    assert "on rank 1" in notebook_of_then.run("%xla_wait").text
    now, then = now_and_then(notebook_of_then, "detached")
    assert now == then


def test_a_checkpoint_resumes_within_its_epoch_to_the_recorded_weights(notebook_of_then):
    kernel = notebook_of_then
    kernel.run("folder = 'checkpoint'")
    text = kernel.run(RECORD["cells"]["checkpoint"].replace("--out ", "--out model,")).text
    assert "Resuming from checkpoint/save-000006" in text and "Warning" not in text
    assert kernel.value("steps") == 6
    now, then = now_and_then(kernel, "checkpoint")
    assert now == pytest.approx(then, abs=1e-5)


def test_an_exported_script_trains_to_the_recorded_weights(notebook_of_then):
    kernel = notebook_of_then
    subprocess.run([sys.executable, "train.py"], cwd=kernel.folder, check=True)
    kernel.run("model = torch.load('train.results.pt', weights_only=False)['model']")
    now, then = now_and_then(kernel, "export")
    assert now == pytest.approx(then, abs=1e-5)


def test_every_place_that_a_release_could_name_leads_to_its_function():
    for place in (STORED.parent / "places.txt").read_text().split():
        assert callable(stable.find(stable.name_at(*place.rsplit(".", 1)))), place


def test_a_name_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises(ImportError, match=r"later xla_magic.*Upgrade"):
        stable.find("new")


def our_modules(stream):
    """The modules of ours that the pickles in this stream name."""
    found = set()
    position = 0
    while position < len(stream):
        operations = list(pickletools.genops(stream[position:]))
        position += operations[-1][2] + 1
        for _, argument, _ in operations:
            if isinstance(argument, str) and argument.startswith("xla_magic."):
                found.add(argument)
            elif isinstance(argument, bytes) and argument.startswith(b"\x80\x05"):
                found |= our_modules(argument)  # A class's code is a pickle within the pickle.
    return found


def stream_of(path, start=0):
    return bytes(PickleBuffers.within(bytearray(path.read_bytes()[start:])).segments[0])


def test_new_results_and_checkpoints_use_only_stable_names(kernel):
    for name in ("results", "awkward", "checkpoint"):
        kernel.run(CELLS["setup"] + "folder = 'saves'")
        kernel.run(CELLS[name])
    kernel.run("""%%xla_spawn -n 1 --each only=[0] --out helper,ask
from IPython.display import display
ask = input
def helper(options):
    !echo
    return display(xla_magic.gather(options.store, xla_magic.Checkpoint))""")
    results = list(kernel.folder.rglob("*.pickle"))
    assert len(results) == 6
    assert set().union(*(our_modules(stream_of(path)) for path in results)) == {"xla_magic.stable"}
    saved = [path for path in kernel.folder.glob("saves/*/*") if path.suffix != ".json"]
    assert saved and not any(b"xla_magic" in path.read_bytes() for path in saved)


def test_a_new_side_file_uses_only_stable_names(notebook, export):  # noqa: F811
    notebook.run(
        TORCH + "import functools, logging, xla_magic\nclass Dotted(dict): __getattr__ = dict.get\n"
        "def counter():\n    n = 0\n    return functools.cache(lambda: n)\n"
        "whole, file = np.arange(4), open('notes', 'w+'); view = whole[1:]\n"
        "sent = [Dotted(a=nn.Linear(1, 1)), counter(), DistributedSampler([1], 1, 0), torch.Generator(), "
        "logging.StreamHandler(), file, functools.partial(xla_magic.log, a=1)]"
    )
    notebook.run("%%xla_spawn\nsent, whole, view")
    assert our_modules(stream_of(export().path.with_suffix(".inputs"), 64)) == {"xla_magic.stable"}
