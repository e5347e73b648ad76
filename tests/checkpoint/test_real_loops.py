"""Loops and objects that differ from the manual's, outside a rank."""

import collections
import contextlib
import io
import itertools
import random
import re

import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

from tests.checkpoint.test_alone import Killed
from xla_magic import Checkpoint, UsageError


def stopped_and_resumed(program, stop_at):
    """`program` takes a function to call at each step. Give what its second run gives."""
    steps = itertools.count()

    def step():
        if next(steps) == stop_at:
            raise Killed

    with pytest.raises(Killed):
        program(step)
    return program(step)


class Meter:
    def __init__(self):
        self.total = torch.zeros(2)
        self.seen = set()


def test_objects_at_any_depth_stay_the_same_objects(tmp_path):
    def make():
        net = nn.Linear(1, 1)
        weight = nn.Parameter(torch.rand(2))
        array = np.zeros(2)
        meter = Meter()
        state = {"deep": [{"net": net}, (weight, array)], "meter": meter, "same": [net]}
        return Checkpoint(tmp_path, state=state), state, net, weight, array, meter

    checkpoint, state, net, weight, array, meter = make()
    array += 3
    meter.total += 1
    meter.seen.add(5)
    state["later"] = nn.Linear(1, 1)
    checkpoint.save()
    _, again, *members = make()
    assert (
        again["deep"][0]["net"] is members[0] is again["same"][0] and again["meter"] is members[3]
    )
    assert members[0].weight == net.weight and members[1].equal(weight)
    assert members[2].tolist() == [3, 3] and again["deep"][1][1] is members[2]
    assert (members[3].total.tolist(), members[3].seen) == ([1, 1], {5})
    assert (
        type(again["later"].weight) is nn.Parameter
        and again["later"].weight == state["later"].weight
    )


def test_keys_that_print_alike_are_distinct(tmp_path):
    def make(values):
        a, b, c, d = map(torch.tensor, values)
        return {1: a, "1": b, "a.b": c, "a": {"b": d}}

    Checkpoint(tmp_path, state=make([1, 2, 3, 4])).save()
    for state in (make([0] * 4), {}):
        Checkpoint(tmp_path, state=state)
        assert state == make([1, 2, 3, 4])


def test_a_member_that_was_added_or_removed_is_refused(tmp_path):
    Checkpoint(tmp_path, nets=[nn.Linear(1, 1), nn.Linear(1, 1)]).save()
    for count, text in ((1, "it also has `nets.1`"), (3, "it has no `nets.2`")):
        with pytest.raises(UsageError, match=text):
            Checkpoint(tmp_path, nets=[nn.Linear(1, 1) for _ in range(count)])


def test_what_cannot_be_saved_is_found_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"cannot save `counts`.*defaultdict\(int\)"):
        Checkpoint(tmp_path, model=nn.Linear(1, 1), counts=collections.defaultdict(lambda: 0))
    Checkpoint(tmp_path, counts=collections.defaultdict(int)).save()


def test_a_lazy_model_resumes(tmp_path):
    def program(step):
        torch.manual_seed(0)
        model = nn.LazyLinear(1)
        for _ in Checkpoint(tmp_path, every=1, model=model).loop(range(3)):
            step()
            model(torch.ones(2))
            model.weight.data += 1
        return model.weight

    assert stopped_and_resumed(program, 2).min() > 2


@pytest.mark.parametrize("wraps_the_epochs", [False, True])
def test_a_loop_that_skips_too_much_is_refused_and_the_advice_works(tmp_path, wraps_the_epochs):
    def program(step, skips=True):
        state = {"epoch": 0, "done": []}
        checkpoint = Checkpoint(tmp_path, every=1, state=state)
        epochs = range(state["epoch"] if skips else 0, 3)
        if wraps_the_epochs:
            epochs = checkpoint.loop(epochs)
        for epoch in epochs:
            state["epoch"] = epoch + 1
            for item in checkpoint.loop(range(4)):
                step()
                state["done"].append((epoch, item))
        return state["done"]

    with pytest.raises(UsageError, match="begin at its start"):
        stopped_and_resumed(program, 6)
    assert program(int, skips=False) == list(itertools.product(range(3), range(4)))


def test_after_a_break_running_again_changes_nothing(tmp_path, capsys):
    def program(trains_on):
        weight = torch.zeros(1)
        checkpoint = Checkpoint(tmp_path, weight=weight)
        for epoch in checkpoint.loop(range(9)):
            weight += 1
            if epoch == 2:
                break
        if trains_on:
            for _ in checkpoint.loop(range(2)):
                weight += 10
        return weight.item()

    assert program(False) == 3 and "Warning" not in capsys.readouterr().err
    assert program(False) == 3 and "add another checkpoint.loop" in capsys.readouterr().err
    assert program(True) == 23


def test_the_code_after_a_finished_inner_loop_has_its_variables(tmp_path):
    def program(step):
        means = []
        checkpoint = Checkpoint(tmp_path, every=1, means=means)
        for _ in checkpoint.loop(range(2)):
            total = count = 0
            for item in checkpoint.loop(range(3)):
                loss = torch.tensor(item)
                total += item
                count += 1
            step()
            means.append((total / count, loss.item()))
        return means

    assert stopped_and_resumed(program, 1) == [(1, 2), (1, 2)]


def test_a_cell_that_catches_an_error_and_tries_again_resumes(tmp_path):
    weight = torch.zeros(1)
    failures = iter([False, False, True])
    checkpoint = Checkpoint(tmp_path, every=1, weight=weight)
    while weight < 5:
        with contextlib.suppress(Killed):
            for _ in checkpoint.loop(range(5)):
                weight += 1
                if next(failures, False):
                    raise Killed
    assert weight == 5


@pytest.mark.parametrize("form", ["islice(loop(items), 4)", "zip(range(4), loop(items))"])
def test_a_wrapper_that_counts_is_named_and_the_advice_works(tmp_path, capsys, form):
    def program(step, is_inside=False):
        done = []
        loop = Checkpoint(tmp_path / str(is_inside), every=1, done=done).loop
        items = range(9)
        if is_inside:
            for item in loop(itertools.islice(items, 4)):
                step()
                done.append(item)
        elif "zip" in form:
            for _, item in zip(range(4), loop(items), strict=False):
                step()
                done.append(item)
        else:
            first_four = itertools.islice(loop(items), 4)
            for item in first_four:
                step()
                done.append(item)
        return done

    assert stopped_and_resumed(lambda step: program(step, True), 2) == [0, 1, 2, 3]
    assert "Warning" not in capsys.readouterr().err
    stopped_and_resumed(program, 2)
    assert f"This {form.partition('(')[0]}() counts from 0 again" in capsys.readouterr().err


def test_a_resumed_bar_goes_on(tmp_path):
    def program(step):
        counts = []
        with tqdm(
            Checkpoint(tmp_path, every=1).loop(range(10)), mininterval=0, file=io.StringIO()
        ) as bar:
            for _ in bar:
                step()
                counts.append((bar.n, bar.total))
        return counts, bar.n

    assert stopped_and_resumed(program, 4) == ([(n, 10) for n in range(4, 10)], 10)


TRAINING = """
random.seed(0), np.random.seed(0), torch.manual_seed(0)
model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
items, indices, ema = [1.0, 2.0, 3.0, 4.0, 5.0], np.arange(5), torch.zeros(2)
state = {{"ema": ema}}
checkpoint = Checkpoint(folder, every=4, model=model, {named})
for epoch in checkpoint.loop(range(3)):
    {each_epoch}
    for item in checkpoint.loop(items):
        step()
        optimizer.zero_grad()
        model(torch.tensor([item + float(indices[0])])).square().sum().mul(0.01).backward()
        optimizer.step()
        {each_item}
result = model.weight.item(), ema.tolist(), state["ema"].tolist()
"""


def run(folder, step=int, named="", each_epoch="pass", each_item="pass", before=""):
    namespace = {**globals(), "folder": folder, "step": step, "random": random}
    exec(
        before + TRAINING.format(named=named, each_epoch=each_epoch, each_item=each_item), namespace
    )
    return namespace["result"]


OPTIMIZER = "optimizer=optimizer, "
REBOUND = {"each_item": "ema = 0.9 * ema + item"}
IN_A_DICT = {
    "named": OPTIMIZER + "state=state",
    "each_item": "state['ema'] = 0.9 * state['ema'] + item",
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("mistake", "advice", "mended"),
    [
        ({"each_epoch": "random.shuffle(items)"}, "items=items", None),
        ({"each_epoch": "np.random.shuffle(indices)"}, "indices=indices", None),
        ({"each_epoch": "scheduler.step()"}, "scheduler=scheduler", None),
        ({"each_item": "ema.lerp_(torch.rand(2), 0.1)"}, "ema=ema", None),
        ({"named": ""}, "optimizer=optimizer", None),
        (REBOUND, 'state["ema"]', IN_A_DICT),
        (REBOUND | {"named": OPTIMIZER + "ema=ema"}, 'state["ema"]', IN_A_DICT),
    ],
)
def test_state_that_is_not_saved_is_named_and_the_advice_works(
    tmp_path, capsys, mistake, advice, mended
):
    mistake = {"named": OPTIMIZER} | mistake
    run(tmp_path / "mistaken", **mistake)
    (warning,) = capsys.readouterr().err.splitlines()
    assert advice in warning
    mended = mended or mistake | {"named": mistake["named"] + advice}
    resumed = stopped_and_resumed(lambda step: run(tmp_path / "cut", step, **mended), 13)
    assert resumed == run(tmp_path / "whole", **mended)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "correct",
    [
        {"before": "batch = torch.zeros(2)", "each_item": "batch = torch.rand(2); batch += 1"},
        {"before": "losses = []", "each_item": "losses.append(item)"},
        {"before": "teacher = nn.Linear(2, 2)", "each_item": "teacher(ema)"},
        {"each_epoch": "items = [2.0, 1.0]; random.shuffle(items)"},
        {
            "named": OPTIMIZER
            + "chain=(chain := torch.optim.lr_scheduler.ChainedScheduler([scheduler]))",
            "each_epoch": "chain.step()",
        },
        {"named": OPTIMIZER + "_=[wrapper := nn.Sequential(model)]"},
    ],
)
def test_correct_loops_get_no_warning(tmp_path, capsys, correct):
    run(tmp_path, **{"named": OPTIMIZER} | correct)
    assert "Warning" not in capsys.readouterr().err


def test_a_fresh_start_says_so(tmp_path, capsys):
    Checkpoint(tmp_path / "a")
    printed = capsys.readouterr()
    assert "has no checkpoint yet, so the run starts from the beginning" in printed.out
    assert not printed.err
    Checkpoint(tmp_path / "a", resume=tmp_path / "b")
    assert f"Warning: {tmp_path / 'b'} has no checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize("stop_at", [3, 5, 9])
def test_a_folds_best_score_and_patience_outlast_a_stop_within_an_epoch(tmp_path, stop_at, capsys):
    def program(step):
        state = {"kept": []}
        checkpoint = Checkpoint(tmp_path, every=1, state=state)
        for fold in checkpoint.loop(range(2)):
            best = np.inf
            waited = 0
            for epoch in checkpoint.loop(range(4)):
                for _ in checkpoint.loop(range(2)):
                    step()
                score = np.float32([1, 3, 2, 0][epoch])
                waited += 1
                if score < best:
                    best = score
                    waited = 0
                    state["kept"].append((fold, epoch))
                if waited == 2:
                    break
        return state["kept"]

    assert stopped_and_resumed(program, stop_at) == [(0, 0), (1, 0)]
    assert "Warning" not in capsys.readouterr().err


class Stopper:
    def __init__(self):
        self.patience = 5
        self.waited = 0


def test_a_best_score_weights_or_stopper_that_no_save_has_gets_a_warning(tmp_path, capsys):
    net = nn.Linear(1, 1)
    stopper = Stopper()
    unused = Stopper()
    best = np.inf
    best_weights = None
    best_step = printed = 0
    state = {}
    for epoch in Checkpoint(tmp_path, every=1, net=net, state=state).loop(range(2)):
        best_step = state["step"] = best_step + 1000
        best = min(best, np.float64(epoch))
        if not epoch:
            best_weights = net.state_dict()
        stopper.waited += 1
        printed += unused.patience
    named = re.findall("The loop changes `(.*?)`", capsys.readouterr().err)
    assert sorted(named) == ["best", "best_weights", "stopper"] and best_weights


def test_a_counter_gets_a_warning_if_the_loop_computes_with_it(tmp_path, capsys):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    warmed = passed = seen = accumulated = shown = logged = 1000
    state = {"kept": 0}
    lines = []
    unchanged = 5
    for _ in Checkpoint(tmp_path, every=1, optimizer=optimizer, state=state).loop(range(3)):
        warmed += 1
        passed += 2
        seen += 3
        accumulated += 5
        shown += 7
        logged = logged + 11
        state["kept"] += 1
        optimizer.param_groups[0]["lr"] = min(1, warmed / unchanged) * state["kept"]
        torch.manual_seed(passed)
        if accumulated % 2:
            optimizer.step()
        if seen > 2000:
            break
        if shown % 2:
            text = f"step {shown}"
            print(text, shown / 2)
        lines.append(logged)
    named = re.findall("The loop changes `(.*?)`", capsys.readouterr().err)
    assert sorted(named) == ["accumulated", "passed", "seen", "warmed"]


WITH_HELPERS = """
import functools, torch
from xla_magic import Checkpoint
state = {{"sum": 0}}
count = 0
def use(): state["sum"] += count
{helpers}
checkpoint = Checkpoint(folder, every=1, state=state)
for epoch in range(2):
    for item in checkpoint.loop(range(3)):
        step()
        {each_item}
    {each_epoch}
"""
COUNTS = "def tick():\n    global count\n    count += 1"


def run_with_helpers(folder, source, step=int):
    path = folder.with_suffix(".py")
    path.write_text(source)
    namespace = {"__name__": "__main__", "folder": folder, "step": step}
    exec(compile(source, str(path), "exec"), namespace)
    return namespace["state"]["sum"]


@pytest.mark.parametrize(
    ("helpers", "each_item"),
    [
        ("", "count += 1; use()"),
        ("def outer(): use()", "count += 1; print([outer() for _ in 'a'])"),
        ("@torch.no_grad()\ndef rate(): return 1 / count", "count += 1; state['sum'] += rate()"),
        ("rate = functools.partial(lambda n: n / count, 2)", "count += 1; state['sum'] += rate()"),
        (
            "class Ramp(torch.nn.Module):\n    def forward(self, x): return x * count\n"
            "net = torch.nn.Sequential(Ramp())",
            "count += 1; state['sum'] += net(2)",
        ),
        (COUNTS, "tick(); state['sum'] += count"),
        (COUNTS, "tick(); use()"),
        (
            "class Sum:\n    def step(): state['sum'] += item\n"
            "def update():\n    if count % 2: return\n    Sum.step()",
            "count += 1; update()",
        ),
    ],
)
def test_a_counter_of_a_helper_gets_a_warning_whose_advice_works(
    tmp_path, capsys, helpers, each_item
):
    source = WITH_HELPERS.format(helpers=helpers, each_item=each_item, each_epoch="pass")
    expected = run_with_helpers(tmp_path / "whole", source)
    (warning,) = capsys.readouterr().err.splitlines()
    assert 'use state["count"]' in warning
    mended = re.sub(r"(?<!global )\bcount\b", 'state["count"]', source)
    resumed = stopped_and_resumed(lambda step: run_with_helpers(tmp_path / "cut", mended, step), 4)
    assert resumed == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("helpers", "each_item", "each_epoch"),
    [
        ("", "count += 1", "pass"),
        ("", "count, last = count + 1, item", "pass"),
        ("folder.with_suffix('.py').write_text('An edit, and no Python')", "use()", "pass"),
        ("def show():\n    if count % 2: print(count / 2)", "count += 1; show()", "pass"),
        ("def show():\n    if count % 2: return\n    print(count)", "count += 1; show()", "pass"),
        ("master_print = print\ndef show(): master_print(count)", "count += 1; show()", "pass"),
        ("rows = iter('ab')", "[rows for rows in 'cd']", "pass"),
        (
            "rows = iter('ab')\nclass Data:\n    def __init__(self): self.rows = list(rows)\n"
            "data = Data()",
            "state['sum'] += len(data.rows)",
            "pass",
        ),
        ("def add(count): state['sum'] += count", "count += 1; add(item)", "pass"),
        ("def pick():\n    global count\n    count = 2 * item", "pick(); use()", "pass"),
        ("", "count = item + 1; use()", "pass"),
        (COUNTS, "use()", "tick()"),
    ],
)
def test_a_helper_that_resumes_rightly_gets_no_warning(
    tmp_path, capsys, helpers, each_item, each_epoch
):
    source = WITH_HELPERS.format(helpers=helpers, each_item=each_item, each_epoch=each_epoch)
    resumed = stopped_and_resumed(lambda step: run_with_helpers(tmp_path / "cut", source, step), 4)
    assert resumed == run_with_helpers(tmp_path / "whole", source)
    assert not capsys.readouterr().err


def test_an_inner_function_is_a_helper_too(tmp_path, capsys):
    count = 0
    batches = itertools.cycle("ab")

    def repeated():
        return next(batches) * count

    for _ in Checkpoint(tmp_path).loop(range(2)):
        count += 1
        repeated()
    assert re.findall("`(.*?)`", capsys.readouterr().err) == ["batches", "count"]


def test_a_counter_that_a_resumed_run_counts_again_gets_no_warning(tmp_path, capsys):
    state = {"total": 0}
    checkpoint = Checkpoint(tmp_path, every=1, state=state)
    epoch = 1000
    rate = 0.5
    while epoch < 1003:
        for item in checkpoint.loop(range(2)):
            state["total"] += item * rate
        epoch += 1
        rate /= 2
    assert state["total"] == 0.875 and not capsys.readouterr().err


def test_an_iterator_that_the_loop_draws_from_gets_a_warning_whose_advice_works(tmp_path, capsys):
    batches = itertools.cycle("abc")
    with open(tmp_path / "log", "w") as file:
        for _ in Checkpoint(tmp_path / "drawn").loop(range(2)):
            file.write(next(batches))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "checkpoint.loop(zip(range(steps), batches))" in warning

    def program(step):
        batches = itertools.cycle("abc")
        seen = []
        for _, batch in Checkpoint(tmp_path, every=1, seen=seen).loop(zip(range(5), batches)):  # noqa: B905
            step()
            seen.append(batch)
        return "".join(seen)

    assert stopped_and_resumed(program, 2) == "abcab"
    assert not capsys.readouterr().err
