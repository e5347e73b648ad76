"""Objects whose own pickle would lose something."""

from tests.cells import IMPORTS, PROBLEM, TORCH


def test_an_optimizer_keeps_its_hooks_and_what_a_subclass_added(kernel):
    kernel.run(f"""{IMPORTS}{PROBLEM}
class Twice(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {{}})
        self.inner = torch.optim.SGD(self.param_groups, 0.25)
        self.param_groups = self.inner.param_groups
    def step(self):
        self.inner.step(); self.inner.step()
optimizer, calls = Twice(model.parameters()), []
optimizer.register_step_post_hook(lambda *_: calls.append("notebook"))
decay = torch.optim.lr_scheduler.StepLR(optimizer, 9)
""")
    kernel.run("""%%xla_spawn -n 1 --out model,optimizer,calls
model.to(device)
optimizer.register_step_post_hook(lambda *_: calls.append("cell"))
for _ in range(3):
    optimizer.zero_grad()
    F.cross_entropy(model(X.to(device)), Y.to(device)).backward()
    optimizer.step()
""")
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("calls") == ["notebook", "cell"] * 3
    assert kernel.value("optimizer.inner.param_groups is optimizer.param_groups")


def test_hooks_added_in_the_cell_do_not_replace_the_notebooks(kernel):
    kernel.run(IMPORTS + "torch.utils.hooks.RemovableHandle.next_id = 0\nlayer = nn.Identity()")
    kernel.run("for _ in range(50): layer.register_forward_hook(lambda _, __, x: x + 1)")
    kernel.run(
        "%%xla_spawn -n 1 --out seen\nlayer.register_forward_hook(lambda _, __, x: x * 2)\n"
        "seen = layer(0)"
    )
    assert kernel.value("seen") == 100


def test_the_wrappers_that_share_a_lock_between_forks_work_between_ranks(kernel):
    kernel.run(f"""{IMPORTS}{PROBLEM}
import torch_xla.distributed.xla_multiprocessing as xmp
wrapped, in_turn = xmp.MpModelWrapper(model), xmp.MpSerialExecutor()
batches = MpDeviceLoader([X], xm.xla_device())
def visit():
    os.mkdir('occupied'); time.sleep(0.1); os.rmdir('occupied')
    return rank""")
    kernel.run("""%%xla_spawn -n 3 --gather seen,logits
xm.rendezvous('all at once')
seen, logits = in_turn.run(visit), wrapped.to(device)(*batches)""")
    assert kernel.value("seen, [own.allclose(model(X), atol=1e-5) for own in logits]") == (
        [0, 1, 2],
        [True] * 3,
    )


def test_ranks_write_to_the_file_of_a_memmap(notebook):
    notebook.run(
        TORCH + "table = np.lib.format.open_memmap('table.npy', 'w+', 'i4', (3, 2))\n"
        "column, readable = table[::-1, 1], np.load('table.npy', mmap_mode='r')\ntable[2] = 7"
    )
    notebook.run(
        "%%xla_spawn -n 2 --gather seen\ntable[rank, 0] = rank + 1\ncolumn[rank + 1] = rank + 3\n"
        "column.flush()\nseen = readable[2].tolist()"
    )
    assert notebook.value("table.tolist(), seen") == ([[1, 4], [2, 3], [7, 7]], [[7, 7]] * 2)


def test_a_memmap_whose_name_is_another_files_by_now_is_copied(notebook):
    notebook.run(TORCH + "old = np.memmap('data', 'u1', 'w+', shape=2)\nold[:] = 5")
    notebook.run("os.remove('data')\npathlib.Path('data').write_bytes(b'xy')")
    notebook.run("%%xla_spawn -n 1 --out seen\nseen = old.tolist()")
    assert notebook.value("seen") == [5, 5]


def test_objects_with_pickling_of_their_own_or_no_file_go_as_they_are(notebook):
    notebook.run(f"""{TORCH}
class Quiet(torch.optim.SGD):
    def __getstate__(self): return {{**super().__getstate__(), 'note': 'kept'}}
class Text(str):
    def __getattr__(self, name): raise AttributeError(name)
quiet, text, gone = Quiet([torch.ones(1)]), Text('a'), np.memmap('gone', 'u1', 'w+', shape=1)
os.remove('gone')
file = open('notes', 'w+'); file.write('abc'); file.seek(1)""")
    notebook.run("%%xla_spawn --out seen\nseen = quiet.note, str(text), int(gone[0]), file.read()")
    assert notebook.value("seen, file.close()") == (("kept", "a", 0, "bc"), None)


def test_a_managers_objects_work_and_shared_tensors_get_a_warning(kernel):
    kernel.run(
        IMPORTS + "import multiprocessing\nmanager = multiprocessing.Manager()\n"
        "scores, shared = manager.dict(), torch.zeros(2).share_memory_()"
    )
    cell = kernel.run("%%xla_spawn -n 2\nscores[rank] = shared[rank] = 5")
    scores = kernel.value("scores.copy(), manager.shutdown()")[0]
    assert scores == {0: 5, 1: 5}
    assert "`shared` is in shared memory, but each rank gets a copy" in cell.text
