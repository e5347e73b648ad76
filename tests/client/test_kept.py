import pytest

from tests.cells import IMPORTS, PROBLEM, TORCH, TRAIN
from tests.kernel import eventually, is_alive

STEP = TRAIN.replace("range(3)", "range(1)")


def in_ranks(kernel, expression, flags=""):
    kernel.run(f"%%xla_spawn --keep --gather seen {flags}\nseen = {expression}")
    return kernel.value("seen")


def test_training_continues_across_cells_without_compiling_again(kernel):
    kernel.run(IMPORTS + PROBLEM)
    kernel.run("%%xla_spawn -n 2 --keep" + STEP)
    kernel.run("%%xla_spawn --keep --out model" + STEP)
    kernel.run("%%xla_spawn --keep --out model" + STEP)
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("xla_magic.last_run().ranks[0].pulse.health.compilations") == 0
    assert in_ranks(kernel, "model.out.weight.device.type") == ["xla"] * 2


@pytest.mark.stacks
def test_the_latest_change_wins(kernel):
    kernel.run(
        "import numpy as np\nepoch, config, data = 0, {'lr': 1}, np.zeros(10**5)\ndef rate(): return config['lr']"
    )
    kernel.run(
        "%%xla_spawn -n 2 --keep\nepoch += 5\nconfig['lr'] = 2\ndata[0] = 7\ndef its_rate(): return rate()"
    )
    look = "epoch, its_rate(), float(data[0])"
    assert in_ranks(kernel, look)[1] == (5, 2, 7)
    kernel.run("config['lr'] = 3")
    assert in_ranks(kernel, look)[1] == (5, 3, 7)
    kernel.run("epoch = 0\ndata[-1] = 1\ndef rate(): return -config['lr']")
    assert in_ranks(kernel, look)[1] == (0, -3, 0)


def test_a_name_that_the_ranks_set_is_not_reset_by_the_notebooks_older_value(notebook):
    notebook.run("total = 'old'")
    notebook.run("%%xla_spawn -n 2 --keep --gather share\ntotal = share = rank")
    assert in_ranks(notebook, "total, share") == [(0, 0), (1, 1)]
    assert in_ranks(notebook, "total", "--in total") == ["old"] * 2


def test_a_patched_class_arrives_and_its_instances_keep_their_state(notebook):
    notebook.run(
        "class Counter:\n    count = 0\n    def show(self): return self.count\ncounter = Counter()"
    )
    notebook.run("%%xla_spawn -n 1 --keep\ncounter.count = 4")
    notebook.run("Counter.show = lambda self: -self.count")
    assert in_ranks(notebook, "counter.show()") == [-4]


def test_an_optimizer_made_later_in_the_notebook_trains_the_kept_model(kernel):
    kernel.run(IMPORTS + PROBLEM)
    kernel.run("%%xla_spawn -n 1 --keep\nmodel.to(device);")
    kernel.run("optimizer = torch.optim.SGD(model.parameters(), 0.1)")
    assert in_ranks(kernel, "optimizer.param_groups[0]['params'][0] is model.hidden.weight") == [
        True
    ]


@pytest.mark.parametrize("flags", ["", "--out model"])
@pytest.mark.parametrize(
    "change", ["model.eval()", "sgd.param_groups[0]['name'] = 1", "model.eval(); sgd.name = 1"]
)
def test_training_goes_on_after_a_small_change_in_the_notebook(kernel, change, flags):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    step = STEP.replace("torch.optim.SGD(model.parameters(), 0.5)", "sgd")
    kernel.run(f"%%xla_spawn -n 2 --keep {flags}{step}")
    kernel.run(f"%%xla_spawn --keep{step}")
    kernel.run(change)
    kernel.run(f"%%xla_spawn --keep --out model{step}")
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("model.training") == ("eval" not in change)


def test_a_result_does_not_reset_what_holds_the_optimizer(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 8)")
    kernel.run("decay, state = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5), {'sgd': sgd, 'n': 0}")
    for _ in range(3):
        kernel.run(
            "%%xla_spawn -n 1 --keep --out model\nsgd.step(); decay.step(); state['n'] += 1\nmodel.to(device)"
        )
    seen = "sgd.param_groups[0]['lr'], state['n'], state['sgd'] is decay.optimizer is sgd"
    assert in_ranks(kernel, seen) == [(1, 3, True)]


def test_loading_the_first_weights_again_resets_the_ranks(kernel):
    kernel.run(IMPORTS + PROBLEM + "first = copy.deepcopy(model.state_dict())")
    kernel.run("%%xla_spawn -n 2 --keep" + STEP)
    kernel.run("model.load_state_dict(first)")
    assert in_ranks(kernel, "model.out.bias.tolist()")[0] == kernel.value("model.out.bias.tolist()")


def test_a_lazy_model_keeps_the_weights_that_the_ranks_gave_it(notebook):
    notebook.run(TORCH + "lazy = nn.LazyLinear(2)")
    before = in_ranks(notebook, "lazy(torch.ones(3)).tolist()", "-n 1")
    notebook.run("lazy.eval()")
    assert in_ranks(notebook, "lazy(torch.ones(3)).tolist(), lazy.training") == [(before[0], False)]


def test_weights_that_the_notebook_changed_win(kernel):
    kernel.run(IMPORTS + PROBLEM)
    kernel.run("%%xla_spawn -n 2 --keep" + STEP)
    kernel.run("model.out.bias.data.fill_(3)")
    assert in_ranks(kernel, "model.out.bias.tolist()") == [[3] * 3] * 2


def test_a_ranks_own_seed_and_directory_last(kernel):
    kernel.run(IMPORTS)
    kernel.run("%%xla_spawn -n 2 --keep\ntorch.manual_seed(rank); os.chdir('/')")
    assert in_ranks(kernel, "torch.initial_seed(), os.getcwd()") == [(0, "/"), (1, "/")]


@pytest.mark.stacks
def test_an_exception_or_an_interrupt_keeps_the_state(kernel):
    kernel.run(IMPORTS)
    kernel.run("%%xla_spawn -n 3 --keep\nx = rank + 1")
    error = kernel.fail(
        "%%xla_spawn --keep\nxm.rendezvous('a')\n1 / rank\nxm.rendezvous('b')"
    ).error
    assert "still have their variables" in error
    cell = kernel.start(
        "%%xla_spawn --keep\nopen(f'in-{rank}', 'w').close()\nxm.rendezvous('c') if rank else time.sleep(600)"
    )
    kernel.wait_for("in-0", "in-1", "in-2")
    kernel.interrupt()
    assert kernel.finish(cell).error_name == "KeyboardInterrupt"
    assert in_ranks(kernel, "xm.mesh_reduce('total', x, sum)") == [6] * 3


def test_lost_state_is_said_to_be_gone(kernel):
    kernel.run("import os")
    assert (
        "state is gone" in kernel.fail("%%xla_spawn -n 2 --keep\nx = 1\nif rank: os._exit(1)").error
    )
    pid = in_ranks(kernel, "os.getpid()")[1]
    kernel.run(f"os.kill({pid}, 9)")
    assert eventually(lambda: "rank 1 was killed" in kernel.run("%xla_status").printed)
    assert "state is gone" in kernel.fail("%%xla_spawn --keep\n1", "UsageError").error
    assert in_ranks(kernel, "'x' in globals()") == [False] * 2


@pytest.mark.parametrize(
    ("backend", "meet"), [("xla", "xm.rendezvous('x')"), ("torch", "dist.barrier()")]
)
def test_ranks_looks_at_some_and_refuses_a_collective(kernel, backend, meet):
    kernel.run(IMPORTS if backend == "xla" else "import torch.distributed as dist")
    kernel.run(f"%%xla_spawn -n 3 --keep --backend {backend}\nx = rank * 10")
    kernel.run("late = 1")
    assert in_ranks(kernel, "x + late", "--ranks 1-2") == [11, 21]
    assert "Run it without --ranks" in kernel.fail(f"%%xla_spawn --keep --ranks 0\n{meet}").error
    assert "0 to 2" in kernel.fail("%%xla_spawn --keep --ranks 3\n1", "UsageError").error
    kernel.run(f"%%xla_spawn --keep\n{meet};")
    assert in_ranks(kernel, "x + late") == [1, 11, 21]


def test_other_ranks_are_refused_and_nothing_is_destroyed(kernel):
    pids = in_ranks(kernel, "__import__('os').getpid()", "-n 2")
    assert "%xla_stop" in kernel.fail("%%xla_spawn --keep -n 4\n1", "UsageError").error
    kernel.run("%%xla_spawn -n 3\n1")
    assert "2 ranks kept" in kernel.run("%xla_status").printed
    assert in_ranks(kernel, "__import__('os').getpid()") == pids
    kernel.run("%xla_stop")
    assert not any(map(is_alive, pids))


def test_an_edited_module_is_pointed_out(kernel):
    (kernel.folder / "mine.py").write_text("x = 1")
    kernel.run("%%xla_spawn -n 1 --keep\nimport mine")
    (kernel.folder / "mine.py").write_text("x = 2")
    assert "importlib.reload(mine)" in kernel.run("%%xla_spawn --keep\nmine.x").text


def test_in_sends_an_unchanged_class_again(notebook):
    notebook.run("class CFG:\n    lr = 1")
    notebook.run("%%xla_spawn -n 1 --keep\nCFG.lr = 7")
    for flag, expected in (("", 7), ("--in CFG", 1)):
        notebook.run(f"%%xla_spawn --keep --out lr {flag}\nlr = CFG.lr")
        assert notebook.value("lr") == expected


def test_a_setting_that_is_switched_back_reaches_kept_ranks(kernel):
    kernel.run("import torch")
    seen = []
    for is_on in (False, True, False, True):
        kernel.run(f"torch.set_grad_enabled({is_on})")
        seen += in_ranks(kernel, "torch.is_grad_enabled()", "-n 1")
    assert seen == [False, True, False, True]


def test_what_the_notebook_changes_during_a_background_cell_is_sent_with_the_next(kernel):
    kernel.run("import os, time, torch\nconfig, count = {'lr': 1}, 0")
    kernel.run(
        "%%xla_spawn -n 1 --keep --background\nconfig['lr']; count = 1\n"
        "while not os.path.exists('go'): time.sleep(0.02)"
    )
    kernel.run(
        "torch.set_grad_enabled(False); config['lr'] = 2; count = 5; open('go', 'w').close()"
    )
    try:
        kernel.run("%xla_wait")
        assert in_ranks(kernel, "torch.is_grad_enabled(), config['lr'], count") == [(False, 2, 5)]
    finally:
        kernel.run("torch.set_grad_enabled(True)")


@pytest.mark.stacks
def test_a_reset_to_the_value_last_sent_arrives(kernel):
    reset = "seed_everything(); epoch = 0; history.clear(); os.environ['MODE'] = 'a'; options.update(n=0)"
    kernel.run(
        IMPORTS + "import random\nhistory, options = [], {}\n"
        "def seed_everything(): torch.manual_seed(0); np.random.seed(0); random.seed(0)\n" + reset
    )
    look = "torch.rand(1).item(), np.random.rand(), random.random(), epoch, history, os.environ['MODE'], options"
    first = in_ranks(kernel, look, "-n 1")
    for cell in (f"%%time\n{reset}", f"%pwd\n{reset}\n1 / 0"):
        kernel.run(
            "%%xla_spawn --keep\nepoch += 1; history.append(1); os.environ['MODE'] = 'b'; options['n'] = 1"
        )
        kernel.attempt(cell)
        assert in_ranks(kernel, look) == first
    assert in_ranks(kernel, look)[0][:3] != first[0][:3]
    kernel.run("del os.environ['MODE']")


def test_a_cell_that_cannot_load_loses_no_change(kernel):
    kernel.run(
        "history = []\nclass Broken:\n    def __reduce__(self): return int, ('x',)\nbroken = Broken()"
    )
    kernel.run("%%xla_spawn -n 2 --keep\nhistory.append(1)")
    kernel.run("history.append(2); later = [history]")
    assert "could not be loaded" in kernel.fail("%%xla_spawn --keep\nlater, broken").error
    assert in_ranks(kernel, "later, later[0] is history") == [([[1, 2]], True)] * 2


def test_a_model_that_the_ranks_dropped_leaves_the_device_and_can_come_again(kernel):
    kernel.run(IMPORTS + PROBLEM + "import gc, weakref")
    kernel.run("%%xla_spawn -n 1 --keep\nold = weakref.ref(model.to(device)); model = None")
    kernel.run("again = [model]")
    assert in_ranks(kernel, "gc.collect() * 0, old(), type(again[0]).__name__") == [
        (0, None, "Net")
    ]


def test_a_debugger_works_in_the_notebook_while_ranks_are_kept(kernel):
    kernel.run("%%xla_spawn -n 1 --keep\n1")
    cell = kernel.run(
        "def f():\n    x = 5\n    import pdb; pdb.set_trace()\n    x = 6\n    return x\nf()",
        ["p x", "n", "c"],
    )
    assert "5" in cell.printed
    assert "Unknown" not in cell.text
