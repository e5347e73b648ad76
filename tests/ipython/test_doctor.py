import dataclasses

from tests.backends.test_layout import chips, host
from xla_magic.controller.hosts import transports
from xla_magic.controller.hosts.connections import Host
from xla_magic.ipython import doctor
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


def test_the_self_test_launches_twice_and_checks_a_collective(kernel):
    report = kernel.run("%xla_doctor --check").printed
    assert "launch: passed" in report
    assert "launch again: passed" in report
