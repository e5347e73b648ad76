"""--track, with the real TensorBoard and wandb. The kernel's network has no route out."""

import json

import pytest

from tests.kernel import ROOT, Kernel, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tracked")]

NO_ROUTE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
SPAWN = "%%xla_spawn -n 2"
CURVE = "\nfor epoch in range(3):\n    xla_magic.log(epoch=epoch, loss=rate * epoch + rank)\n"
WAIT = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A kernel in which a stand-in for wandb's server listens on loopback."""
    folder = tmp_path_factory.mktemp("tracking")
    with Kernel(
        folder, NO_ROUTE, {"WANDB_ERROR_REPORTING": "false", "HOME": str(folder)}
    ) as kernel:
        kernel.run(f"""import os, runpy
wandb_server = runpy.run_path({str(ROOT / "tests/wandb_server.py")!r})["start"]()
os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{{wandb_server.server_port}}" """)
        yield kernel


def test_a_missing_key_is_reported_while_the_run_goes_and_tensorboard_gets_its_curves(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracked.run("os.environ.pop('WANDB_API_KEY', None)")
    flags = "--name a --each rate=[2] --track wandb,tensorboard --background"
    tracked.run(f"{SPAWN} {flags}{CURVE}{WAIT}")
    assert eventually(lambda: "set WANDB_API_KEY" in tracked.run("%xla_status").text, 120)
    (tracked.folder / "go").touch()
    assert "tensorboard --logdir runs" in tracked.run("%xla_wait").text
    (folder,) = tracked.folder.glob("runs/a-*/rate=2")
    points = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == [(0, 0.5), (1, 2.5), (2, 4.5)]


def test_wandb_gets_each_attempt_with_its_points_and_its_end(tracked):
    tracked.run("os.environ['WANDB_API_KEY'] = 'a' * 40\nrate = 2")
    cell = tracked.run(
        f"{SPAWN} --name b --retries 1 --track wandb\nassert xla_magic.attempt() == 2{CURVE}"
    )
    runs = tracked.value("wandb_server.runs")
    assert {run["name"]: run["exitcode"] for run in runs.values()} == {"b": 1, "b attempt-2": 0}
    assert all(f"/team/xla_magic/runs/{name}" in cell.text for name in runs)
    assert "Warning" not in cell.text
    rows = [json.loads(row) for run in runs.values() for row in run["history"]]
    assert [(row["epoch"], row["loss"]) for row in rows] == [(0, 0.5), (1, 2.5), (2, 4.5)]


def test_a_sweep_gets_one_link_to_its_group_in_wandb(tracked):
    tracked.run("os.environ['WANDB_API_KEY'] = 'a' * 40")
    cell = tracked.run("%%xla_spawn -n 1 --each rate=[2] --track wandb\npass")
    run = tracked.value("wandb_server.runs.clear() or __import__('xla_magic').last_run().id")
    assert f"/team/xla_magic/groups/{run}" in cell.text


def test_wandb_offline_stores_the_curves_and_says_that_it_uploads_nothing(tracked):
    cell = tracked.run(
        f"{SPAWN} --name c --each rate=[2] --track wandb --env WANDB_MODE=offline{CURVE}"
    )
    assert "wandb is offline" in cell.text and "Warning" not in cell.text
    (record,) = tracked.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(text in record.read_bytes() for text in (b"c rate=2", b"loss", b"2.5", b"4.5"))
