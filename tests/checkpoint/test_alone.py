"""Checkpoint outside a rank. A kill is an exception, after which every object is made again."""

import contextlib
import errno
import functools
import json
import multiprocessing
import pickle
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

from xla_magic import Checkpoint, UsageError
from xla_magic.checkpoint.storage.store import Store


class Killed(Exception):
    pass


class Noisy(Dataset):
    def __init__(self):
        self.loaded = []
        self.own = np.random.default_rng(5)

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = random.random() + np.random.rand() + self.own.random()
        return torch.rand(4) + noise + index / 20


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) + index for index in range(20))


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "workers": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=2, worker_init_fn=random.seed
    ),
    "lasting workers": lambda: DataLoader(
        Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "stream": lambda: DataLoader(Stream(), 4),
    "list": lambda: list(torch.rand(5, 4, 4)),
}
FORMS = {
    "enumerate inside": lambda loop, loader: loop(enumerate(loader)),
    "enumerate around": lambda loop, loader: enumerate(loop(loader)),
    "tqdm inside": lambda loop, loader: enumerate(loop(tqdm(loader))),
    "tqdm around": lambda loop, loader: tqdm(loop(enumerate(loader))),
}


def train(directory, loader="shuffled", form="enumerate around", kill=None, epochs=3, **options):
    """`kill` counts the steps of this call. Gives all that must be the same."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    batches = LOADERS[loader]()
    mixer = np.random.default_rng(3)
    state = {"losses": []}
    named = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "state": state}
    options = {"every": 1} | options
    loop = Checkpoint(directory, **options, **named).loop if directory else lambda items: items
    steps = 0
    for epoch in loop(range(epochs)):
        if epoch == 1:
            model[0].requires_grad_(True)
        scale = torch.rand(())
        state["total"] = 0.0
        if epoch:
            scheduler.step()
        for index, batch in FORMS[form](
            lambda items, mixer=mixer, batches=batches: loop(items), batches
        ):
            if steps == kill:
                raise Killed
            steps += 1
            loss = model(batch * scale + mixer.random()).square().mean()
            loss.backward()
            state["total"] += loss.item()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        state["losses"].append(state["total"])
    weights = {key: value.tolist() for key, value in model.state_dict().items()}
    return weights, state["losses"], random.random(), torch.rand(1).item()


@functools.cache
def unbroken(loader="shuffled", form="enumerate around"):
    return train(None, loader, form)


def settle():
    """A killed process would have stopped its writer. Here it is let finish."""
    for thread in threading.enumerate():
        if thread.name == "xla_magic checkpoint":
            thread.join()


def killed(directory, *args, **options):
    with pytest.raises(Killed):
        train(directory, *args, **options)
    settle()


def saves(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("kills", [(5,), (7, 4), (1, 2, 2, 6)])
@pytest.mark.parametrize(
    "loader",
    [pytest.param(name, marks=[pytest.mark.slow] * ("workers" in name)) for name in LOADERS],
)
def test_a_killed_run_ends_as_one_without_checkpoints(tmp_path, loader, kills, capsys):
    for kill in kills:
        killed(tmp_path, loader, kill=kill)
    assert train(tmp_path, loader, every=4) == unbroken(loader)
    printed = capsys.readouterr()
    assert printed.out.count("Resuming from") == len(kills) and "Warning" not in printed.err


@pytest.mark.parametrize("every", [1, 2, 5])
@pytest.mark.parametrize("form", FORMS)
def test_enumerate_and_tqdm_may_stand_inside_or_around(tmp_path, form, every):
    killed(tmp_path, form=form, kill=8, every=every)
    assert train(tmp_path, form=form, every=4) == unbroken(form=form)


def test_an_enumerate_that_cannot_be_corrected_is_named(tmp_path, capsys):
    for last in (2, 4):
        for index, item in enumerate(tqdm(Checkpoint(tmp_path).loop(range(last)))):
            assert index == item - last + 2
    assert capsys.readouterr().err.count("counts from 0 again") == 1


@pytest.mark.slow
def test_a_loop_that_raises_leaves_no_worker_behind(tmp_path):
    before = set(multiprocessing.active_children())
    with pytest.raises(Killed):
        for _ in Checkpoint(tmp_path).loop(LOADERS["workers"]()):
            raise Killed
    assert set(multiprocessing.active_children()) <= before


def test_skipped_samples_are_not_loaded(tmp_path):
    seen = []
    for kill in (3, None):
        data = Noisy()
        with contextlib.suppress(Killed):
            for batch in Checkpoint(tmp_path, every=1).loop(DataLoader(data, 4)):
                if len(seen) == kill:
                    raise Killed
                seen.append(batch)
    assert (len(seen), data.loaded) == (5, list(range(12, 20)))


def test_loops_in_a_row_and_a_break(tmp_path):
    def run(kill):
        done = []
        checkpoint = Checkpoint(tmp_path, every=1, done=done)
        for phase in "ab":
            for epoch in checkpoint.loop(range(2)):
                for name in ("train", "test"):
                    for step in checkpoint.loop(range(9)):
                        if len(done) == kill:
                            raise Killed
                        done.append((phase, epoch, name, step))
                        if step == 1:
                            break
        return done

    for kill in (3, 5, 8, 11):
        with pytest.raises(Killed):
            run(kill)
        settle()
    assert run(None) == [
        (p, e, n, s) for p in "ab" for e in range(2) for n in ("train", "test") for s in range(2)
    ]


def test_a_finished_checkpoint_says_so_and_a_longer_loop_goes_on(tmp_path, capsys):
    first = train(tmp_path, every="1h")
    assert train(tmp_path)[:2] == first[:2]
    printed = capsys.readouterr()
    assert "after 3 of 3 items" in printed.out and "nothing was trained" in printed.err
    assert train(tmp_path, epochs=4) == train(None, epochs=4)
    assert "nothing was trained" not in capsys.readouterr().err


def test_a_loop_that_ends_before_the_saved_position_trains_nothing(tmp_path, capsys):
    killed(tmp_path, kill=7)
    assert train(tmp_path, kill=0, epochs=1)[1] == unbroken()[1][:1]
    assert "nothing was trained" in capsys.readouterr().err


def test_a_cell_that_has_lost_its_inner_loop_is_refused(tmp_path):
    with pytest.raises(Killed):
        checkpoint = Checkpoint(tmp_path, every=1)
        for _ in checkpoint.loop(range(2)):
            for item in checkpoint.loop(range(2)):
                if item:
                    raise Killed
    with pytest.raises(UsageError, match="an inner loop that the cell no longer has"):
        for _ in Checkpoint(tmp_path).loop(range(2)):
            pass


def test_save_by_hand(tmp_path):
    state = {"best": torch.zeros(2)}
    checkpoint = Checkpoint(tmp_path, every=None, state=state)
    with pytest.raises(Killed):
        for item in checkpoint.loop(range(9)):
            if item == 3:
                checkpoint.save()
            state["best"] += 1
            if item == 5:
                raise Killed
    best = torch.zeros(2)
    assert next(iter(Checkpoint(tmp_path, state={"best": best}).loop(range(9)))) == 4
    assert best.tolist() == [4, 4]
    array = np.arange(3)
    Checkpoint(tmp_path / "plain", array=array).save()
    expected = random.random()
    array[:] = 0
    Checkpoint(tmp_path / "plain", array=array)
    assert (array.tolist(), random.random()) == ([0, 1, 2], expected)


def test_keep_and_starting_again(tmp_path, capsys):
    train(tmp_path, keep=3)
    assert len(saves(tmp_path)) == 3
    killed(tmp_path, kill=1, resume=False)
    assert len(saves(tmp_path)) == 1 and "Resuming" not in capsys.readouterr().out
    assert train(tmp_path / "next", resume=tmp_path) == unbroken()
    position = "after 0 of 3 items of the outer loop, and 1 of 5 items of the loop within it"
    assert position in capsys.readouterr().out


def tuned(directory, epochs, steps=None, in_loop=None, **settings):
    optimizer = torch.optim.AdamW(nn.Linear(1, 1).parameters(), **{"lr": 0.5} | settings)
    named = {"optimizer": optimizer}
    if steps:
        named["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in Checkpoint(directory, **named).loop(range(epochs)):
        optimizer.param_groups[0].update(in_loop or {})
        for stepper in named.values():
            stepper.step()
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("first", "edit", "text"),
    [
        ({}, {"lr": 0.01}, "has lr=0.01 in `optimizer` (it was 0.5), but"),
        ({}, {"betas": (0.5, 0.9)}, "has betas=(0.5, 0.9) in `optimizer` (it was (0.9, 0.999))"),
        ({"steps": 9}, {"lr": 0.01}, "has lr=0.01 in `optimizer` (it was 0.5), but"),
        ({"steps": 9}, {"steps": 20}, "has T_max=20 in `scheduler` (it was 9), but"),
    ],
)
def test_an_edited_setting_that_resuming_undoes_is_named(tmp_path, capsys, first, edit, text):
    tuned(tmp_path, 2, **first)
    for epochs in (3, 4):
        rate = tuned(tmp_path, epochs, **first | edit)
        assert text in capsys.readouterr().err
    assert rate == tuned(tmp_path / "unedited", 4, **first)


@pytest.mark.parametrize("options", [{}, {"steps": 9}, {"in_loop": {"lr": 0.1}}])
def test_a_setting_that_the_loop_changes_is_no_edit(tmp_path, capsys, options):
    for epochs in (2, 3, 4):
        tuned(tmp_path, epochs, **options)
    assert "Warning" not in capsys.readouterr().err


def test_an_edit_that_the_loop_repeats_holds(tmp_path, capsys):
    tuned(tmp_path, 2)
    assert tuned(tmp_path, 3, lr=0.01, in_loop={"lr": 0.01}) == 0.01
    capsys.readouterr()
    assert tuned(tmp_path, 4, lr=0.01) == 0.01 and "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["torn", "lost", "cut", "flipped", "metadata", "manifest"])
def test_a_damaged_save_gives_way_to_the_one_before(tmp_path, damage, capsys):
    killed(tmp_path, kill=7, every=3)
    before, newest = (tmp_path / name for name in saves(tmp_path))
    data = next(newest.glob("*.distcp"))
    if damage == "torn":
        (newest / "xla_magic.json").unlink()
    elif damage == "lost":
        data.unlink()
    elif damage == "flipped":
        dcp_to_torch_save(newest, tmp_path / "all.pt")
        weight = torch.load(tmp_path / "all.pt")["model"]["0.weight"].numpy().tobytes()
        data.write_bytes(data.read_bytes().replace(weight, weight[::-1]))
    else:
        path = {"cut": data, "metadata": newest / ".metadata"}.get(
            damage, newest / "xla_magic.json"
        )
        path.write_bytes(path.read_bytes()[:100])
    assert train(tmp_path, every=None) == unbroken()
    assert f"{before} is used instead" in capsys.readouterr().err


def test_with_no_readable_save_nothing_is_overwritten(tmp_path):
    killed(tmp_path, kill=7)
    for path in tmp_path.glob("*/*.distcp"):
        path.write_bytes(b"x")
    with pytest.raises(UsageError, match=r"is damaged.*resume=False"):
        train(tmp_path)
    assert len(saves(tmp_path)) == 2


def test_a_later_format_is_refused(tmp_path):
    Checkpoint(tmp_path).save()
    (tmp_path / "save-000001/xla_magic.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match="Upgrade xla_magic"):
        Checkpoint(tmp_path)


def test_a_full_disk_keeps_the_last_good_save(tmp_path, monkeypatch, capsys):
    killed(tmp_path, kill=4, keep=1)
    good = saves(tmp_path)
    write = Store.write_pieces

    def fill_the_disk(*args):
        write(*args)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write_pieces", fill_the_disk)
        assert train(tmp_path, keep=1) == unbroken()
    assert saves(tmp_path) == good
    assert f"No space left on device. The last good one is {tmp_path / good[0]}" in (
        capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (lambda: {"model": nn.Linear(2, 4)}, "weight, which was [3, 2] and is now [4, 2]"),
        (lambda: {"model": nn.Linear(2, 3, bias=False)}, "had bias then"),
        (lambda: {"model": nn.Linear(2, 3), "more": {}}, "it has no `more`"),
        (dict, "it also has `model`"),
        (lambda: {"model": nn.Sequential(nn.Linear(2, 3))}, "has 0.bias now, and had not then"),
        (lambda: {"model": torch.ones(3)}, "was a Linear, and is now a Tensor"),
    ],
)
def test_a_mismatch_loads_nothing(tmp_path, other, text):
    Checkpoint(tmp_path, first=[1], model=nn.Linear(2, 3)).save()
    first = []
    with pytest.raises(UsageError, match="Nothing was loaded") as raised:
        Checkpoint(tmp_path, first=first, **other())
    assert text in str(raised.value) and first == []


def test_an_optimizer_with_other_parameters_is_refused(tmp_path):
    layer = nn.Linear(1, 1)
    Checkpoint(tmp_path, optimizer=torch.optim.SGD(layer.parameters())).save()
    with pytest.raises(UsageError, match=r"had groups of \[2\] parameters, and now has \[1\]"):
        Checkpoint(tmp_path, optimizer=torch.optim.SGD([layer.bias]))


def test_another_batch_size_is_refused(tmp_path):
    killed(tmp_path, kill=2)
    with pytest.raises(UsageError, match="had 5 items then, and has 7 now"):
        train(tmp_path, "own generator")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"every": 0}, "every=0"),
        ({"every": "soon"}, "duration"),
        ({"keep": 0}, "keep=0"),
        ({"step": 3}, "Put it in a dict"),
        ({"loader": DataLoader([1])}, r"checkpoint.loop\(loader\)"),
        ({"directory": "/proc/none"}, "cannot be written"),
        ({"directory": "nothing://a"}, "cannot open"),
    ],
)
def test_bad_arguments(tmp_path, options, text):
    with pytest.raises(UsageError, match=text):
        Checkpoint(**{"directory": tmp_path} | options)


def test_a_checkpoint_describes_itself_and_refuses_misuse(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    assert repr(checkpoint) == f"<Checkpoint in {tmp_path}: nothing saved>"
    with pytest.raises(TypeError, match=r"such as range\(10\), not 10"):
        checkpoint.loop(10)
    with pytest.raises(TypeError, match="Make it in the cell that trains"):
        pickle.dumps(checkpoint)


def test_weights_load_without_xla_magic(tmp_path, monkeypatch):
    weights = train(tmp_path, every=None)[0]
    for name in list(sys.modules):
        if name.partition(".")[0] == "xla_magic":
            monkeypatch.setitem(sys.modules, name, None)  # Importing it now raises.
    dcp_to_torch_save(tmp_path / saves(tmp_path)[-1], tmp_path / "all.pt")
    loaded = torch.load(tmp_path / "all.pt")["model"]
    assert {key: value.tolist() for key, value in loaded.items()} == weights
