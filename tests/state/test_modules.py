"""What the notebook did to imported modules holds in the ranks."""

import pytest

from tests.cells import IMPORTS
from xla_magic.state.edits.parts import Step
from xla_magic.state.modules import import_log, importing

CONFIG = "class C:\n    lr = 1\nLR = 1\nD = {'a': 1}\ndef show(): return C.lr, LR, D['a']\n"


@pytest.mark.stacks
def test_assignments_into_the_users_module_arrive_and_the_latest_wins(kernel):
    (kernel.folder / "config.py").write_text(CONFIG)
    kernel.run("import config as conf\nfrom config import C, D as table, show")
    kernel.run("C.lr = 5; conf.LR = 6\ndef tune(): table['a'] += 6\ntune()")
    look = "%%xla_spawn -n 1 --keep --out seen\nseen = show()\n"
    kernel.run(look + "C.lr = conf.LR = 0")
    assert kernel.value("seen") == (5, 6, 7)
    kernel.run("conf.LR = 8")
    kernel.run(look)
    assert kernel.value("seen") == (0, 8, 7)


SETTINGS = """
import argparse
args, SIZES, SEEN = argparse.Namespace(lr=1), {"a": [1], "b": [2]}, []
class C:
    depth = width = 1
"""
TRAINING = """
from settings import SEEN, SIZES, C, args
def look(): return args.lr, SIZES, SEEN, C.depth, C.width
"""


@pytest.fixture
def project(kernel):
    (kernel.folder / "settings.py").write_text(SETTINGS)
    (kernel.folder / "training.py").write_text(TRAINING)
    kernel.run("import settings, training\nfrom settings import C, args")
    yield kernel
    kernel.run("import sys\ndel sys.modules['settings'], sys.modules['training']")


def test_what_calls_did_to_the_users_module_arrives(project):
    project.run("""
settings.SEEN.append(3); del settings.SIZES['b']
for key in ['a']: settings.SIZES[key].append(2)
for name, value in {'depth': 4}.items(): setattr(C, name, value); setattr(args, 'l' + 'r', value)
setattr(C, 'width', 5)
""")
    cell = project.run("%%xla_spawn -n 2 --gather seen\nseen = training.look()")
    assert project.value("seen") == [(4, {"a": [1, 2]}, [3], 4, 5)] * 2
    assert "Warning" not in cell.text


@pytest.mark.parametrize("keep", ["", "--keep"])
def test_the_cell_and_the_module_have_the_same_object(project, keep):
    project.run(f"%%xla_spawn -n 2 {keep}\nargs.lr")
    project.run(f"%%xla_spawn -n 2 --gather lr {keep}\nargs.lr += rank\nlr = training.look()[0]")
    assert project.value("lr, args.lr") == ([1, 2], 1)
    project.run("args.lr = 7")
    project.run(f"%%xla_spawn -n 2 --gather lr {keep}\nargs.lr += rank\nlr = training.look()[0]")
    assert project.value("lr") == [7, 8]


def test_a_changed_object_stays_the_one_that_its_module_holds_elsewhere(kernel):
    (kernel.folder / "linked.py").write_text("""
import torch
net, history = torch.nn.Linear(1, 1, bias=False), [0]
sgd = torch.optim.SGD(net.parameters(), 1)
def step(log=history):
    net.weight.sum().backward(); sgd.step(); log.append(net.weight.item())
""")
    kernel.run("import linked, torch\nlinked.history.clear()")
    kernel.run("linked.net.load_state_dict({'weight': torch.full((1, 1), 5.)})")
    kernel.run("%%xla_spawn -n 1 --out seen\nlinked.step()\nseen = linked.history")
    assert kernel.value("seen") == [4]


def test_what_kept_ranks_put_into_a_module_stays(kernel):
    (kernel.folder / "diary.py").write_text("NOTES = []\ndef note(x): NOTES.append(x)")
    kernel.run("import diary\nfrom diary import NOTES, note")
    kernel.run("%%xla_spawn -n 1 --keep\nnote(1)")
    kernel.run("%%xla_spawn --keep --out seen\nNOTES.append(2); note(3)\nseen = NOTES, diary.NOTES")
    assert kernel.value("seen") == ([1, 2, 3], [1, 2, 3])


def test_an_object_that_nobody_changed_follows_an_edit_of_its_module(project):
    (project.folder / "settings.py").write_text(SETTINGS.replace("lr=1", "lr=222"))
    project.run("from settings import args as untouched\ndel args")
    project.run("%%xla_spawn -n 1 --out lr\nprint(untouched)\nlr = training.look()[0]")
    assert project.value("lr") == 222


def test_an_imported_object_that_cannot_be_pickled_is_imported_by_the_rank(kernel):
    (kernel.folder / "locks.py").write_text("import threading\nLOCK = threading.Lock()")
    kernel.run("from locks import LOCK\nfrom threading import _active_limbo_lock as librarys")
    cell = kernel.run(
        "%%xla_spawn -n 1 --out same\nimport locks\nwith librarys: same = LOCK is locks.LOCK"
    )
    assert kernel.value("same") is True
    assert "`LOCK` cannot be pickled, so each rank imports its own" in cell.text
    assert "`librarys`" not in cell.text


def test_patches_and_settings_of_libraries_arrive(new_kernel):
    kernel = new_kernel()
    kernel.run("""
import sys, numpy as np, pandas as pd, sklearn, torch, matplotlib.pyplot as plt
from PIL import ImageFile
from torch import nn
from tqdm.auto import tqdm
ImageFile.LOAD_TRUNCATED_IMAGES = True
plain, BIAS = nn.GELU.forward, 7
nn.GELU.forward = lambda self, x: plain(self, x) + BIAS
plt.style.use('ggplot'); plt.rcParams['figure.dpi'] = 31
tqdm.pandas(); np.seterr(all='raise'); np.set_printoptions(precision=2); sys.setrecursionlimit(4321)
sklearn.set_config(transform_output='pandas'); torch.set_grad_enabled(False)
torch.multiprocessing.set_sharing_strategy('file_system'); pd.set_option('display.precision', 2)
def look():
    return (
        ImageFile.LOAD_TRUNCATED_IMAGES, nn.GELU()(torch.zeros(())).item(),
        plt.rcParams['axes.facecolor'], plt.rcParams['figure.dpi'],
        pd.Series([-1]).progress_apply(abs).tolist(), np.geterr(), str(np.ones(1) / 3),
        sys.getrecursionlimit(), sklearn.get_config(), torch.is_grad_enabled(),
        torch.multiprocessing.get_sharing_strategy(), str(pd.Series([1 / 3])),
    )
""")
    cell = kernel.run("%%xla_spawn -n 2 --gather seen\nseen = look()")
    assert kernel.value("seen") == [kernel.value("look()")] * 2
    assert "Warning" not in cell.text


def test_an_assignment_that_cannot_be_sent_gets_a_warning_and_imports_nothing(kernel):
    (kernel.folder / "held.py").write_text("LOCK = N = None")
    kernel.run("import held, threading\nheld.LOCK, held.N = threading.Lock(), 1")
    cell = kernel.run("%%xla_spawn -n 1 --out seen\nimport sys\nseen = 'held' in sys.modules")
    assert "assigned to `held.LOCK` cannot be pickled" in cell.text
    assert kernel.value("seen") is False
    kernel.run("%%xla_spawn -n 1 --out seen\nseen = held.LOCK, held.N")
    assert kernel.value("seen") == (None, 1)


def test_a_librarys_one_generator_or_environment_stands_for_the_ranks(kernel):
    kernel.run(IMPORTS + "from numpy.random import permutation\nfrom os import environ")
    kernel.run("from scipy.stats import norm")
    kernel.run(
        "%%xla_spawn -n 2 --gather seen\nnp.random.seed(rank); environ['MINE'] = 'yes'\n"
        "seen = permutation(9).tolist(), float(norm.rvs()), os.getenv('MINE')"
    )
    for rank, seen in enumerate(kernel.value("seen")):
        kernel.run(f"np.random.seed({rank})")
        assert seen == kernel.value("permutation(9).tolist(), float(norm.rvs()), 'yes'")


def test_a_module_that_could_not_be_recorded_is_named(notebook, folder, monkeypatch):
    (folder / "odd.py").write_text("RATE = 1")
    monkeypatch.setattr(import_log, "ImportRecord", lambda *_: 1 / 0)
    notebook.run("import odd\nodd.RATE = 2")
    assert notebook.run("%%xla_spawn\n1") == []
    (warning,) = notebook.run("%%xla_spawn\nodd.RATE")
    assert "could not read the module `odd`" in warning


def test_a_change_to_a_library_that_cannot_be_repeated_gives_a_warning():
    route = (Step("module", "json"), Step("attribute", "gone"))
    with pytest.warns(UserWarning, match=r"`json.gone.size` did not reach the rank"):
        importing.edit_libraries(
            [importing.edit_that_sets((*route, Step("attribute", "size")), 1)], (), {}
        )
