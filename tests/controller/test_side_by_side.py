"""--parallel, --keep-going, grids, and runs that share chips."""

import re
from asyncio import sleep

import pytest

from tests.backends.test_layout import chips, host
from tests.cells import IMPORTS
from tests.kernel import ROOT
from xla_magic.backends import layout
from xla_magic.protocol.hosts import DeviceRequest

ITEMS = tuple(f"k={n}" for n in range(6))
MEET = """
def meet(name, count):
    open(f'here-{name}', 'w')
    while sum(entry.startswith('here-') for entry in os.listdir()) < count:
        time.sleep(0.02)
"""


def states(simulation):
    return [attempt.state for attempt in simulation.record.attempts]


def test_the_next_item_starts_when_devices_come_free(simulation):
    async def script(rank):
        await sleep(50 if rank.job.item == 0 else 10)

    assert not simulation.run(script, items=ITEMS, nprocs=4, parallel=True).cause
    assert states(simulation) == ["succeeded"] * 6
    assert simulation.seconds == pytest.approx(50, abs=1)


def test_every_item_on_a_lost_host_has_failed(simulation):
    at = {5: lambda: simulation.links[-1].close("the agent was killed")}
    simulation.run(lambda rank: sleep(10), items=ITEMS[:3], nprocs=1, parallel=True, at=at)
    assert states(simulation) == ["failed"] * 3


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_failure_stops_the_others_unless_they_may_go_on(simulation, keep_going):
    async def script(rank):
        await sleep(1 if rank.job.item else 5)
        1 / (rank.job.item not in (1, 4))

    outcome = simulation.run(script, items=ITEMS, nprocs=4, parallel=True, keep_going=keep_going)
    if keep_going:
        assert [n for n, state in enumerate(states(simulation)) if state != "succeeded"] == [1, 4]
        assert outcome.report.startswith("2 of 6 items failed.\nk=1; k=4: ranks 0-3 raised")
    else:
        assert states(simulation) == ["stopped", "failed"]
        assert outcome.report.startswith("k=1: ranks 0-3 raised")
    assert simulation.record.current.state == simulation.record.state == "failed"


def test_a_stop_reaches_every_item_and_starts_no_other(simulation):
    at = {3: simulation.stop}
    simulation.run(lambda rank: sleep(99), items=ITEMS, nprocs=4, parallel=True, at=at)
    assert states(simulation) == ["stopped"] * 2 and simulation.seconds < 9


@pytest.mark.parametrize(
    ("facts", "request_", "variable", "values"),
    [
        (host(chips("v5e", 8, "2,4,1")), {"nprocs": 4}, "TPU_VISIBLE_CHIPS", ["0123", "4567"]),
        (host(chips("v3", 4)), {"nprocs": 2}, "TPU_VISIBLE_CHIPS", [*"0123"]),
        (host(chips("v5p", 4)), {"nprocs": 2, "spmd": True}, "TPU_VISIBLE_CHIPS", ["0,1", "2,3"]),
        (host(chips("7x", 8, "2,2,1")), {"nprocs": 2}, "TPU_VISIBLE_CHIPS", ["01"]),
        (
            host(gpus=3, CUDA_VISIBLE_DEVICES="4,6,7"),
            {"device": "cuda"},
            "CUDA_VISIBLE_DEVICES",
            ["", "6", "7"],
        ),
    ],
)
def test_slots_have_devices_and_ports_of_their_own(facts, request_, variable, values):
    slots = layout.plan_slots(DeviceRequest(**request_, parallel=True), [facts])
    rows = [slot.layout.processes[0] for slot in slots]
    assert ["".join(plan.env.get(variable, "") for plan in row) for row in rows] == values
    ports = [plan.env["TPU_PROCESS_PORT"] for row in rows for plan in row if plan.chips]
    assert len(set(ports)) == len(ports)


def test_items_on_a_tpu_have_chips_and_collectives_of_their_own(kaggle):
    kaggle.run(IMPORTS + MEET)
    kaggle.run("""%%xla_spawn --each k=range(2) -n 2 --parallel --gather seen
meet(f'{k}-{rank}', 4)
total = xm.all_reduce('sum', torch.tensor(k + 1.0).to(device)).item()
seen = total, os.environ['TPU_VISIBLE_CHIPS']""")
    seen = kaggle.value("[sorted(item) for item in seen]")
    assert seen == [[(2, "0"), (2, "1")], [(4, "2"), (4, "3")]]


def test_background_runs_take_free_chips_or_wait_and_so_does_the_optuna_recipe(kaggle):
    kaggle.run(IMPORTS + MEET)
    chip = "int(os.environ['TPU_VISIBLE_CHIPS'])"
    for name in "ab":
        kaggle.run(
            f"%%xla_spawn -n 4 --background --gather {name}\nmeet({chip}, 9)\n{name} = {chip}"
        )
    assert "in use by a background run" in kaggle.fail("%%xla_spawn -n 1\n1", "UsageError").error
    kaggle.run("%%xla_spawn -n 1 --background --out c\nc = 1")
    kaggle.run(
        "while 'Waiting for the devices' not in xla_magic.last_run().status: time.sleep(0.02)"
    )
    kaggle.run("meet('notebook', 9)\n%xla_wait")
    assert kaggle.value("sorted(a + b), c") == ([*range(8)], 1)
    page = (ROOT / "docs/guides/sweeps.md").read_text()
    kaggle.run(re.search(r"```python\n(import optuna.*?)```", page, re.DOTALL)[1])
    assert kaggle.value("[t.value == try_rate(0, **t.params) for t in study.trials]") == [True] * 6


def test_a_grid_side_by_side_gives_the_results_of_one_in_turn(kernel):
    kernel.run(IMPORTS + "class CFG:\n    lr = 0\ndef rate(): return CFG.lr\ntorch.manual_seed(0)")
    cell = """%%xla_spawn -n 1 --each CFG.lr=[1,2] --each k=range(2) --out seen {}
time.sleep(0.3 * (k == 0))
seen = rate(), k, torch.rand(1).item()"""
    kernel.run(cell.format(""))
    in_turn = kernel.value("seen")
    assert [item[:2] for item in in_turn] == [(1, 0), (1, 1), (2, 0), (2, 1)]
    kernel.run(cell.format("--parallel"))
    assert kernel.value("seen, CFG.lr") == (in_turn, 0)


def test_after_keep_going_the_other_results_are_recovered_in_their_places(kernel):
    cell = "%%xla_spawn --each k=range(4) --parallel --keep-going --out y {}\ny = 6 // (k - bad)"
    kernel.run("bad = 1")
    assert "k=1: rank 0 raised ZeroDivisionError" in kernel.fail(cell.format("")).error
    kernel.run("%xla_recover")
    assert kernel.value("y") == [-6, None, 6, 3]
    kernel.run("bad = -1")
    assert "`bad` from 1 to -1" in kernel.run(cell.format("--resume")).text
    assert kernel.value("y") == [-6, 3, 6, 3]
