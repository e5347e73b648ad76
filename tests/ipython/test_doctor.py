import dataclasses
import re
import signal
import sys

import pytest

from tests.backends.test_layout import chips, host
from tests.kernel import WIDGET, eventually
from xla_magic import SpawnError, UsageError, __main__, api
from xla_magic.backends import registry
from xla_magic.controller.hosts import transports
from xla_magic.controller.hosts.connections import Connections, Host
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
    found = dataclasses.replace(
        host(chips("v5e", 8), versions), shared_memory=64 << 20, memory=1 << 20
    )
    fixes = [
        problem.fix
        for problem in doctor._problems(
            Host(transports.local(found.environment), None, found), found
        )
    ]
    for wanted in ("torch==2.8.*", "tensorflow-cpu", "libtpu==0.0.17", "num_workers=0", "restart"):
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
    assert hardware_checks._row("launch", machine) == ("FAILED", "rank 0 raised OSError")
    assert hardware_checks._row("4-ranks", machine) == ("skipped", "there is no TPU")


V5E = chips("v5e", 8, "2,4,1")
POD = chips("v4", 4, "2,2,1", workers=["w0", "w1"])


def machine_with(tpu=V5E, programs=("",), backend="torch_xla", obstacle="", **env):
    (backend,) = [known for known in registry.BACKENDS if known.name == backend]
    return hardware_checks.Machine("auto", list(programs), backend, tpu, obstacle, env)


@pytest.mark.parametrize(
    ("check", "machine", "reason"),
    [
        ("2-ranks", machine_with(POD, ["ssh", "ssh"]), "runs on one of the hosts"),
        ("4-ranks", machine_with(chips("v5e", 4, "2,2,1")), "cannot be split into parts of 4"),
        ("side-by-side", machine_with(chips("v5e", 1)), "one job at a time"),
        ("data-parallel", machine_with(backend="torch_tpu"), "it needs torch_xla"),
        ("missing-host", machine_with(POD, ["ssh", "ssh"]), "runs on one of the hosts"),
        ("missing-host", machine_with(POD, ["", "ssh"], obstacle="it is in use"), "it is in use"),
        ("colab", machine_with(obstacle="it is in use", COLAB_TPU_1VM="1"), "it is in use"),
    ],
)
def test_a_check_that_the_machine_does_not_allow_says_why(check, machine, reason):
    result, text = hardware_checks._row(check, machine)
    assert result == "skipped" and reason in text


@pytest.mark.parametrize(
    ("check", "error", "said"),
    [
        ("after-sigterm", "Device or resource busy", "Device or resource busy"),
        ("checkpoint", "Device or resource busy", "Device or resource busy"),
        ("checkpoint", "", "The training began again"),
        ("verify", "", "Nothing was compared"),
    ],
)
def test_a_check_fails_on_any_error_but_its_own_and_on_a_wrong_result(
    monkeypatch, check, error, said
):
    def spawn(*_, **__):
        if error:
            raise SpawnError(error)
        print("Nothing was compared")
        return [hardware_checks.self_test.STEPS]

    monkeypatch.setattr(hardware_checks.Machine, "spawn", spawn)
    monkeypatch.setattr(hardware_checks.Machine, "train", spawn)
    result, text = hardware_checks._row(check, machine_with())
    assert result == "FAILED" and said in text


@pytest.mark.parametrize(
    ("launch", "seconds", "said"),
    [
        ("lambda _: exit('No peer came')", 60, "ends with: No peer came"),
        ("lambda _: __import__('time').sleep(600)", 0.1, "still waits after 0.1 s"),
    ],
)
def test_a_host_that_starts_alone_is_watched_for_a_while(
    monkeypatch, tmp_path, launch, seconds, said
):
    """Only real hardware shows what libtpu does then, so a script takes the interpreter's place."""
    (tmp_path / "python").write_text(f"#!{sys.executable} -S\nfrom sys import exit\n({launch})(0)")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(hardware_checks, "_ALONE_SECONDS", seconds)
    result, text = hardware_checks._row("missing-host", machine_with(POD, ["", "ssh"]))
    assert result == "passed" and said in text


def test_one_error_in_many_checks_is_told_once(monkeypatch, capsys):
    monkeypatch.setattr(hardware_checks, "_row", lambda *_: ("FAILED", "No chip"))
    monkeypatch.setattr(sys, "argv", ["", "launch", "verify"])
    assert hardware_checks._report(machine_with())
    assert "verify         FAILED   the same error as in launch" in capsys.readouterr().out


def checks_are(monkeypatch, script):
    command = [sys.executable, "-Suc", f"import os, signal, time\nopen(0, 'rb').read()\n{script}"]
    monkeypatch.setattr(doctor.boot, "command", lambda *_: command)


def test_checks_that_crash_are_a_failure_also_in_a_terminal(notebook, monkeypatch, capsys):
    checks_are(monkeypatch, "signal.raise_signal(signal.SIGSEGV)")
    with notebook.entered():
        assert __main__.main(["doctor", "--check", "launch,widgets"]) == 1
    printed, error = capsys.readouterr()
    assert "the checks' process died: Segmentation fault" in printed
    assert "it needs a notebook with ipywidgets" in printed and "A check has failed" in error


def test_an_interrupt_reaches_the_checks(notebook, monkeypatch, tmp_path):
    checks_are(
        monkeypatch,
        "signal.signal(signal.SIGINT, lambda *_: os.mkdir('cleaned') or os._exit(1))\n"
        "print('begun')\nfor _ in range(3000): time.sleep(0.02)",
    )

    def interrupt(text, names):
        if text == "begun\n":
            raise KeyboardInterrupt
        return text

    monkeypatch.setattr(redaction, "anonymous", interrupt)
    with notebook.entered():
        assert __main__.main(["doctor", "--check", "launch"]) == 128 + signal.SIGINT
    assert eventually((tmp_path / "cleaned").exists)


def test_no_check_starts_a_rank_while_a_host_is_out_of_reach(notebook, monkeypatch, capsys):
    async def survey(connections, request):
        return [Host(transports.ssh("private-name", request.notebook), None, None, "No route")]

    monkeypatch.setattr(Connections, "survey", survey)
    checks_are(monkeypatch, "pass")
    with notebook.entered():
        assert __main__.main(["doctor", "--hosts", "private-name", "--check", "launch"]) == 2
    printed, error = capsys.readouterr()
    assert "Names and addresses are hidden" in printed and "private-name" not in printed
    assert error == "No rank was started, since not every host can be reached.\n"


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
