"""Each kind of failure at each stage, on CPU and on the virtual TPU."""

import contextlib
import functools

import psutil
import pytest

from tests.conftest import require_virtual_tpu, require_xla
from tests.controller import faults
from tests.kernel import ROOT, Kernel, eventually, is_alive, on_virtual_tpu

pytestmark = pytest.mark.slow
# A TPU differs from the CPU in taking its chips and giving them back, not in loading or returning.
CASES = [("cpu", stage) for stage in faults.STAGES]
CASES += [("kaggle", stage) for stage in ("opening", "running", "shutdown")]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Gives each host's kernel, in whose ranks a fault can be planted."""
    hook = tmp_path_factory.mktemp("hook")
    (hook / "sitecustomize.py").write_text(faults.SITECUSTOMIZE)
    env = {"PYTHONPATH": f"{hook}:{ROOT}", "XLA_MAGIC_RESCUE_SECONDS": "3"}

    @functools.cache
    def kernel_on(host):
        require_xla() if host == "cpu" else require_virtual_tpu()
        prefix = () if host == "cpu" else on_virtual_tpu(host)
        kernel = kernels.enter_context(Kernel(tmp_path_factory.mktemp("faults"), prefix, env))
        kernel.run("%%xla_spawn -n 2\n1")
        assert eventually(lambda: len(kernel.descendants()) == 2)
        kernel.idle = descriptors(kernel)
        return kernel

    with contextlib.ExitStack() as kernels:
        yield kernel_on


def descriptors(kernel):
    try:
        return [
            process.num_fds() for process in (psutil.Process(kernel.pid), *kernel.descendants())
        ]
    except psutil.NoSuchProcess:
        return None


@pytest.mark.parametrize("kind", faults.KINDS)
@pytest.mark.parametrize(("host", "stage"), CASES)
def test_a_fault_is_blamed_and_leaves_nothing_behind(faulty, host, kind, stage):
    kernel = faulty(host)
    cell = faults.plant(kernel, kind, stage)
    faults.check(kernel, cell, kind, stage)
    if stage in ("running", "returning", "shutdown"):
        assert "last words" in kernel.value("xla_magic.last_run().ranks[1].output")
    assert eventually(lambda: not any(map(is_alive, faults.pids(kernel))))
    kernel.run("%%xla_spawn -n 2 --gather after\nafter = rank")
    assert kernel.value("after") == [0, 1]
    assert eventually(lambda: len(kernel.descendants()) == 2), "only the agent and fork server stay"
    assert eventually(lambda: sum(descriptors(kernel) or [1e9]) <= sum(kernel.idle))
