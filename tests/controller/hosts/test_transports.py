"""The same behaviour over ssh, gcloud and Ray, with real servers on separate hosts."""

import importlib.util
import os
import re
import shutil

import psutil
import pytest

from tests.cells import IMPORTS, PROBLEM, RANKS, TRAIN
from tests.checkpoint import cells as checkpoint_cells
from tests.conftest import require, require_xla
from tests.controller.hosts.pod import ADDRESSES, SSHD, Pod
from tests.kernel import Kernel, eventually, is_alive

pytestmark = pytest.mark.slow

SPECS = {"ssh": "a,b", "gcloud": "gcloud:my-pod/us-central2-b", "ray": "ray"}
SECOND = {"ssh": "b", "gcloud": "my-pod:1", "ray": ADDRESSES["b"]}
IDLE = "\nimport os, time\nos.system('printf x >> starts')\nprint(os.getpid(), flush=True)\ntime.sleep(600)"


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    require_xla()
    require(os.geteuid() == 0 and SSHD and shutil.which("ip"), "needs root, sshd and iproute2")
    with Pod(tmp_path_factory.mktemp("pod")) as pod:
        yield pod


@pytest.fixture(scope="module")
def pods_kernel(pod):
    with Kernel(pod.notebook, pod.prefix, pod.env | {"XLA_MAGIC_LINK_SECONDS": "6"}) as kernel:
        yield kernel


@pytest.fixture(scope="module", params=SPECS)
def connected(request, pod, pods_kernel):
    if request.param == "ray":
        require(importlib.util.find_spec("ray"), "needs Ray")
        pod.start_ray()
    pods_kernel.hosts = f"--hosts {SPECS[request.param]}"
    pods_kernel.second = SECOND[request.param]
    return pods_kernel


@pytest.fixture
def kernel(connected, pod):
    yield connected
    connected.reset()
    for home in (pod.notebook, *pod.homes.values()):
        for path in home.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for home in pod.homes.values():  # A detached run keeps its folder on the first host.
        shutil.rmtree(home / ".xla_magic", ignore_errors=True)


def idle_ranks(kernel):
    kernel.run(f"%%xla_spawn {kernel.hosts} -n 2 --background{IDLE}")

    def pids():  # With no name server, torch may print a warning first.
        outputs = kernel.value(f"[rank.output for rank in {RANKS}] or ['']")
        found = [re.search(r"^\d+$", output, re.M) for output in outputs]
        return all(found) and [int(match[0]) for match in found]

    return eventually(pids, 120)


def test_checkpoints_on_hosts_that_share_no_files(pod, pods_kernel):
    cell = checkpoint_cells.training("--hosts a,b -n 2", every=2)
    kernel = pods_kernel
    kernel.run(checkpoint_cells.SETUP + "folder = 'whole'")
    kernel.run(cell)
    kernel.run("folder, kill, expected = 'cut', 7, weights")
    kernel.fail(cell)
    newest = max(pod.homes["b"].glob("cut/save-*"))
    (newest / "xla_magic.json").unlink()
    kernel.run("kill = None")
    assert f"{newest.name} was not written to its end" in kernel.run(cell).text
    assert kernel.value("weights == expected")
    kernel.reset()


def test_the_torch_backend_spans_hosts(pods_kernel):
    kernel = pods_kernel
    kernel.run(
        "%%xla_spawn --hosts a,local -n 2 --backend torch --gather total\nimport torch\n"
        "total = torch.tensor(rank + 1); torch.distributed.all_reduce(total); total = int(total)"
    )
    assert kernel.value("total") == [3, 3]


def test_ranks_on_two_hosts_reach_the_weights_of_one_process(kernel, pod):
    kernel.run(IMPORTS + PROBLEM)
    cell = kernel.run(
        f"%%xla_spawn {kernel.hosts} -n 4 --out model --gather seen,hashes{TRAIN}hashes = hash('a')\n"
        "print('from', rank)\nseen = local_rank, xr.host_index(), os.path.exists('.xla_magic')"
    )
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("seen") == [(0, 0, False), (1, 0, False), (0, 1, False), (1, 1, False)]
    assert "2 hosts" in cell.text
    assert len(set(kernel.value("hashes"))) == 1
    assert kernel.value(f"{RANKS}[3].output, {RANKS}[3].host") == ("from 3\n", kernel.second)
    logins = pod.keys / "ssh.calls"
    before = logins.read_text() if logins.exists() else ""
    kernel.run(f"%%xla_spawn {kernel.hosts}\n1")
    assert (logins.read_text() if logins.exists() else "") == before, "connections are reused"


def test_local_modules_and_variables_are_carried_and_secrets_stay_off_command_lines(kernel, pod):
    (pod.notebook / "package").mkdir()
    (pod.notebook / "package/__init__.py").write_text("from inner import VALUE")
    kernel.run(
        "import os\nos.environ['SECRET'] = 'hunter2'\ntricky = 'a b; $(touch pwned) \"hunter2'"
    )
    for value in (1, 2):
        (pod.notebook / "inner.py").write_text(f"VALUE = {value}")
        kernel.run(
            f"%%xla_spawn {kernel.hosts} -n 2 --gather seen --env TRICKY=$tricky\nimport package, psutil\n"
            "lines = str([item.info for item in psutil.process_iter(['cmdline'])])\n"
            "seen = package.VALUE, os.environ['TRICKY'] == tricky, os.environ['SECRET'] in lines"
        )
        assert kernel.value("seen") == [(value, True, False)] * 2
    assert not list(pod.notebook.parent.rglob("pwned"))


def test_shell_commands_and_files_reach_every_host(kernel, pod):
    kernel.run(f"%xla_sh {kernel.hosts} echo made > by-shell")
    assert [(home / "by-shell").read_text() for home in pod.homes.values()] == ["made\n"] * 2
    assert "exit code 3" in kernel.fail(f"%xla_sh {kernel.hosts} exit 3").error
    kernel.run(
        f"%%xla_spawn {kernel.hosts} -n 2 --retries 1 --put saved --fetch saved --gather seen\nimport os\n"
        "if xla_magic.attempt() == 1 and rank == 1:\n"
        "    os.mkdir('saved'); open('saved/a b.pt', 'w').write('step 5'); 1 / 0\n"
        "seen = xla_magic.attempt() == 1 or open('saved/a b.pt').read()"
    )
    assert kernel.value("seen") == ["step 5"] * 2
    assert (pod.notebook / "saved/a b.pt").read_text() == "step 5"
    assert "by-shell" in kernel.run(f"%xla_fetch by-* {kernel.hosts}").printed
    assert (pod.notebook / "by-shell").exists()


def test_keeping_failures_hangs_interrupts_and_the_doctor_work_across_hosts(kernel, pod):
    kernel.run(IMPORTS)
    kernel.run(f"%%xla_spawn {kernel.hosts} -n 2 --keep\nx = rank + 1")
    assert (
        f"rank 1 (on {kernel.second}) raised"
        in kernel.fail("%%xla_spawn --keep\n1 / (1 - rank)").error
    )
    error = kernel.fail(
        "%%xla_spawn --keep --timeout 1\nif rank: time.sleep(600)\nxm.rendezvous('x')"
    ).error
    assert "rank 1 at line 2" in error
    cell = kernel.start("%%xla_spawn --keep\nopen('in', 'w').close(); time.sleep(600)")
    assert eventually(lambda: all((home / "in").exists() for home in pod.homes.values()))
    kernel.interrupt()
    assert kernel.finish(cell).error_name == "KeyboardInterrupt"
    kernel.run("%%xla_spawn --keep --gather total\ntotal = xm.mesh_reduce('x', x, sum)")
    assert kernel.value("total") == [3, 3]
    assert kernel.second in kernel.run(f"%xla_doctor {kernel.hosts}").printed
    if "gcloud" in kernel.hosts:
        report = kernel.run(f"%xla_doctor {kernel.hosts} --check launch,gcloud").printed
        assert "2 passed, 0 FAILED" in report and "2 hosts" in report
        assert "host-1" in report and "my-pod" not in report


def test_items_side_by_side_use_every_host(kernel, pod):
    flags = "--each k=range(2) --parallel -n 1"
    kernel.run(f"%%xla_spawn {kernel.hosts} {flags}\nopen('ran', 'w').write(str(k))")
    assert sorted((home / "ran").read_text() for home in pod.homes.values()) == ["0", "1"]


def test_each_bad_host_is_named_with_why_and_the_fix(pod, pods_kernel):
    def refusal(hosts, **env):
        return pods_kernel.fail(
            f"with mock.patch.dict(os.environ, {env}):\n"
            f"    get_ipython().run_cell_magic('xla_spawn', '--hosts {hosts}', '1')",
            "UsageError",
        ).error

    pods_kernel.run("import os, sys\nfrom unittest import mock")
    error = refusal("a,wrong-key,unknown,dark")
    assert "Hosts not ready: 3 of 4" in error
    for said in (
        "ssh-copy-id wrong-key",
        "host key is unknown",
        "ssh unknown true",
        "ssh dark true",
    ):
        assert said in error
    assert "NOT_FOUND" in refusal("gcloud:other")
    (pod.notebook / "torch-2.1.0.dist-info").mkdir()
    pods_kernel.run("sys.path.insert(0, os.getcwd())")
    try:
        assert refusal("a,b").count("%xla_sh --hosts a,b pip install torch==2.1.0") == 2
    finally:
        (pod.notebook / "torch-2.1.0.dist-info").rmdir()
        pods_kernel.run("del sys.path[0]")
    assert "no Python" in refusal("a", XLA_MAGIC_PYTHON="/no such/python")
    for slow in ("mute", "gcloud:slow-pod"):
        error = refusal(slow, XLA_MAGIC_REACH_SECONDS="0.001")
        assert "no answer in 0.001 s" in error and "raise XLA_MAGIC_REACH_SECONDS" in error
    assert "StrictHostKeyChecking" not in (pod.keys / "ssh.calls").read_text()


def test_a_detached_run_outlives_the_notebooks_machine(kernel, pod):
    wait = (
        "import os, time\nopen('began', 'w')\nwhile not os.path.exists('go'):\n    time.sleep(0.02)"
    )
    with Kernel(pod.notebook, pod.prefix, pod.env) as first:
        first.run(
            f"%%xla_spawn {kernel.hosts} -n 2 --backend torch --detach --gather number\n{wait}\nnumber = rank + 1"
        )
        assert eventually(
            lambda: all((home / "began").exists() for home in pod.homes.values()), 120
        )
        for process in [*first.descendants(), psutil.Process(first.pid)]:
            process.kill()
    for home in pod.homes.values():
        (home / "go").touch()
    kernel.run("%xla_wait")
    assert kernel.value("number") == [1, 2]


# These two come last, since Ray takes half a minute to notice that a node is gone.
def test_a_cut_link_fails_the_run_and_the_host_cleans_up_by_itself(kernel, pod):
    pids = idle_ranks(kernel)
    pod.set_link("b", "down")
    try:
        assert f"Host {kernel.second} was lost" in kernel.fail("%xla_wait").error
        assert eventually(lambda: not any(map(is_alive, pids)), 60)
    finally:
        pod.set_link("b", "up")


def test_a_dead_host_fails_the_run_and_no_job_starts_twice(kernel, pod):
    pids = idle_ranks(kernel)
    pod.kill("b")
    pod.boot("b")
    assert f"Host {kernel.second} was lost" in kernel.fail("%xla_wait").error
    assert eventually(lambda: not any(map(is_alive, pids)))
    assert (pod.homes["b"] / "starts").read_text() == "x"
    ours = [pid for pid in pod.pids("b") if "xla_magic" in " ".join(psutil.Process(pid).cmdline())]
    assert ours == []
