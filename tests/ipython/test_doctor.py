import dataclasses
import re

import pytest

from tests.backends.test_layout import chips, host
from tests.kernel import WIDGET
from xla_magic import SpawnError, UsageError, api
from xla_magic.backends import registry
from xla_magic.controller.hosts import transports
from xla_magic.controller.hosts.connections import Host
from xla_magic.ipython import doctor, hardware_checks, redaction
from xla_magic.machine import facts


def test_the_report_describes_the_host_and_holds_no_secret(kaggle):
    kaggle.run("import os\nos.environ.update(HF_TOKEN='hunter2', TPU_API_KEY='hunter2')")
    report = kaggle.run(
        "%xla_doctor\ndel os.environ['HF_TOKEN'], os.environ['TPU_API_KEY']"
    ).printed
    assert "TPU v5e (v5litepod-8), 8 chips. It takes --nprocs 1, 2, 4 or 8" in report
    assert "TPU_PROCESS_ADDRESSES=local  (replaced in the ranks)" in report
    assert "torch_xla 2." in report
    assert "hunter2" not in report


def test_a_holders_command_line_is_shown_without_its_secrets():
    command = "python train.py --hf-token=abc --api_key def --lr 0.1 https://me:ghi@host/x"
    assert facts._without_secrets(command) == (
        "python train.py --hf-token=*** --api_key *** --lr 0.1 https://***host/x"
    )


def test_each_problem_comes_with_its_fix():
    versions = {"torch": "2.9.0", "torch_xla": "2.8.0", "libtpu": "0.0.23", "tensorflow": "2.20.0"}
    found = dataclasses.replace(host(chips("v5e", 8), versions), shared_memory=64 << 20)
    fixes = [
        problem.fix
        for problem in doctor._problems(
            Host(transports.local(found.environment), None, found), found
        )
    ]
    for wanted in ("torch==2.8.*", "tensorflow-cpu", "libtpu==0.0.17", "num_workers=0"):
        assert sum(wanted in fix for fix in fixes) == 1


def results(cell):
    return dict(re.findall(r"^  (\S+) +(passed|FAILED|skipped|look) ", cell.printed, re.MULTILINE))


def test_the_checks_pass_on_kaggle_and_leave_the_notebook_as_it_was(kaggle, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("tmp")
    kaggle.run("%%xla_spawn --keep --device cpu -n 1\nkept = 1")
    kaggle.run("import os\nfrom unittest import mock")
    state = (
        "sorted(name for name in globals() if name[0] != '_'), [run.id for run in xla_magic.runs()]"
    )
    before = kaggle.value(state), sorted(kaggle.folder.rglob("*"))
    cell = kaggle.run(
        f"with mock.patch.dict(os.environ, TMPDIR={str(temporary)!r}):\n    %xla_doctor --check"
    )
    others = dict.fromkeys(["colab", "gcloud", "missing-host"], "skipped") | {"widgets": "look"}
    assert results(cell) == dict.fromkeys(doctor.CHECKS, "passed") | others
    assert "8 ranks on TPU v5e" in cell.printed and WIDGET in cell.outputs[0]
    assert (kaggle.value(state), sorted(kaggle.folder.rglob("*"))) == before
    assert not list(temporary.iterdir())
    kaggle.run("%%xla_spawn --keep\nassert kept")


def test_ranks_that_hold_the_tpu_are_left_alone(kaggle):
    kaggle.run("%%xla_spawn --keep -n 1\nkept = 1")
    cell = kaggle.fail("%xla_doctor --check", "UsageError")
    assert {*results(cell).values()} == {"skipped", "look"} and "%xla_stop" in cell.error
    kaggle.run("%%xla_spawn --keep\nassert kept")


def test_a_checks_error_is_caught_and_becomes_its_row(monkeypatch):
    def spawn(function, args, **options):
        raise SpawnError("rank 0 raised OSError\nLogs: %xla_logs 1")

    monkeypatch.setattr(api, "spawn", spawn)
    machine = hardware_checks.Machine("auto", [""], registry.BACKENDS[0], None, "", {})
    assert hardware_checks._row("launch", machine) == ("launch", "FAILED", "rank 0 raised OSError")
    assert hardware_checks._row("4-ranks", machine) == ("4-ranks", "skipped", "there is no TPU")


def test_an_unknown_check_is_refused():
    with pytest.raises(UsageError, match=r"no check 'lunch'\. There are launch"):
        doctor.examine("auto", "verify,lunch")


def test_the_pasted_report_hides_secrets_and_names_and_keeps_the_facts(monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "hunter2hunter2")
    found = dataclasses.replace(host(chips("v5e", 8)), name="lab-pc", address="10.1.2.3")
    names = redaction.aliases(
        "gcloud:big-pod/europe-west4-b/acme-lab",
        [Host(transports.ssh("ada@tpu.uni.edu", found.environment), None, found)],
    )
    private = (
        "hunter2hunter2 hf_abcdefghijklmnopqrstuvw --api-key=k3y 'token': t0k Bearer b3a "
        "https://me:pa55@site/x lab-pc ada@tpu.uni.edu bob@mail.org 10.1.2.3:8476 34.5.6.7, "
        "ADDRESSES=34.5.6.8:1 fe80::1ff:fe23:4567:890a /home/grace/x big-pod --project=acme-lab"
    )
    hidden = redaction.anonymous(private, names)
    parts = "hunter2 hf_ k3y t0k b3a pa55 lab-pc ada uni bob 10.1 34.5 fe23 grace big acme"
    for part in parts.split():
        assert part not in hidden, hidden
    facts = (
        "libtpu 0.0.21.1, pip install libtpu==0.0.21.1, torch 2.9.0+cpu, TPU_HOST_BOUNDS=2,4,1, "
        "its host key is unknown, at 12:30:01, open(/dev/vfio/0), localhost:8476, xla::add"
    )
    assert redaction.anonymous(facts, names) == facts
