"""A rank as a process: its directory, its forks, and what it leaves behind."""

import json
import os

import pytest

from tests.cells import RANKS
from tests.kernel import eventually


@pytest.mark.parametrize("keep", ["", "--keep"])
@pytest.mark.parametrize("removal", ["shutil.rmtree(here)", "os.rename(here, here + '-old')"])
def test_a_directory_that_was_made_again_is_the_one_that_the_cell_sees(kernel, keep, removal):
    kernel.run("import os, shutil\nos.mkdir('work'); os.chdir('work'); here = os.getcwd()")
    kernel.run(f"%%xla_spawn -n 2 {keep}\n1")
    kernel.run(
        f"import time; time.sleep(0.2)\n{removal}; os.mkdir(here); os.chdir(here)\n"
        "with open('data', 'w') as file: file.write('new')"
    )
    kernel.run(
        f"%%xla_spawn -n 2 {keep} --gather seen\nseen = open('data').read(), os.getcwd() == here"
    )
    assert kernel.value("seen") == [("new", True)] * 2


def test_a_fork_ends_as_it_would_in_a_script(kernel):
    kernel.run("""%%xla_spawn -n 1 --out codes --timeout 60
import os, sys
codes = []
for ending in ['sys.exit(0)', 'sys.exit(3)', 'sys.exit("why")', '1 / 0', 'pass']:
    if (pid := os.fork()) == 0:
        left_open = open('written', 'a')
        left_open.write('x')
        exec(ending)
        break
    codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
""")
    assert kernel.value("codes") == [0, 3, 1, 1, 0]
    assert (kernel.folder / "written").read_text() == "x" * 5
    output = kernel.value(f"{RANKS}[0].output")
    assert "why\nTraceback" in output
    assert "xla_magic/worker" not in output


@pytest.mark.parametrize("end", ["", "os.kill(os.getpid(), 9)"], ids=["success", "killed"])
def test_file_system_sharing_leaves_nothing_in_dev_shm(kernel, end):
    kernel.attempt(f"""%%xla_spawn -n 2
import glob, json, os, torch
torch.multiprocessing.set_sharing_strategy('file_system')
shared = torch.ones(3).share_memory_()
batches = iter(torch.utils.data.DataLoader(torch.ones(64, 2), num_workers=1))
held = next(batches)
pids = os.getpid(), batches._workers[0].pid
files = [path for pid in pids for path in glob.glob(f'/dev/shm/torch_{{pid}}_*')]
folder = os.path.dirname(shared.untyped_storage()._share_filename_cpu_()[0].decode())
with open(f'made-{{rank}}', 'w') as file: json.dump([folder, *files], file)
while len(glob.glob('made-*')) < 2: pass
{end}""")
    made = [
        path
        for record in kernel.folder.glob("made-*")
        for path in json.loads(record.read_text() or "[]")
    ]
    assert len(made) >= 3
    assert eventually(lambda: not any(map(os.path.exists, made)))


def test_a_kept_rank_imports_from_a_folder_that_was_missing_at_its_last_import(kernel):
    missing = (
        "import importlib.util, sys\nsys.path.append('later')\nimportlib.util.find_spec('late')"
    )
    kernel.run(f"%%xla_spawn -n 1 --keep\n{missing}")
    (kernel.folder / "later").mkdir()
    (kernel.folder / "later/late.py").write_text("ANSWER = 42")
    kernel.run("%%xla_spawn --keep --out answer\nfrom late import ANSWER as answer")
    assert kernel.value("answer") == 42


def test_a_fork_of_a_rank_has_no_input_box_and_maps_alone(kernel):
    kernel.run("""%%xla_spawn -n 2 --timeout 60
import os, xla_magic
for call in (input, lambda: print(xla_magic.map(abs, [-1, -2]))):
    if (pid := os.fork()) == 0:
        call()
        break
    os.waitpid(pid, 0)
""")
    output = kernel.value(f"{RANKS}[1].output")
    assert "child process cannot talk to the notebook" in output
    assert "[1, 2]" in output


def test_a_layer_that_the_notebook_replaces_goes_to_the_kept_ranks_device(kernel):
    kernel.run(
        "import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))"
    )
    kernel.run("%%xla_spawn -n 1 --keep\nmodel.to(device);")
    kernel.run("model[1] = torch.nn.Linear(2, 5)")
    kernel.run(
        "%%xla_spawn --keep --out shape\nshape = [*model(torch.ones(2, device=device)).cpu().shape]"
    )
    assert kernel.value("shape") == [5]
