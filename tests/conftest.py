import gc
import importlib.util
import os
import platform
import subprocess

import pytest
from hypothesis import settings

from tests.kernel import FOR_TINY_GRAPHS, OFFLINE, Kernel, on_virtual_tpu
from tests.virtual_tpu.build_standin import build_standin

os.environ.update(OFFLINE)
# Else torch's idle threads spin on the other test's core.
os.environ["OMP_WAIT_POLICY"] = "passive"
if importlib.util.find_spec("torch_tpu"):  # With it, `import torch` aborts if no libtpu is named.
    os.environ.update(build_standin())
else:
    os.environ.update(FOR_TINY_GRAPHS)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
Kernel.collects_rarely = True
gc.disable()  # Until the tests are collected, which is mostly importing.
COSTLY_FIXTURES = ("pod", "frameworks", "kaggle", "faulty", "server")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="only the tests that start no kernel")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a costly fixture go to one of pytest's processes, so it is made once."""
    for item in items:
        if costly := [name for name in COSTLY_FIXTURES if name in item.fixturenames]:
            item.add_marker(pytest.mark.xdist_group(costly[0]))
    if config.getoption("--fast"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]
    gc.freeze()  # Else every collection and every fork would go through all of torch's objects.
    gc.enable()


def _is_slow(item):
    has_kernel = {"shared_kernels", "new_kernel"} & set(item.fixturenames)
    return item.get_closest_marker("slow") or has_kernel


@pytest.fixture(autouse=True)
def _no_kernel_in_a_fast_test(request, monkeypatch):
    def refuse(*_, **__):
        pytest.fail("A test that starts a kernel needs the mark `slow`.")

    if not _is_slow(request.node):
        monkeypatch.setattr(Kernel, "__init__", refuse)


def require(condition, reason):
    """Skip on a machine that lacks something. CI must have it all, wherever it can exist."""
    if not condition:
        must_run = os.environ.get("XLA_MAGIC_CI") and platform.machine() == "x86_64"
        (pytest.fail if must_run else pytest.skip)(reason)


def require_xla():
    reason = "torch_xla is not installed (it has no wheel for Arm or macOS)"
    require(importlib.util.find_spec("torch_xla"), reason)


def require_virtual_tpu():
    require(importlib.util.find_spec("xla_plugins"), "xla-cpu-pjrt exists for x86-64 Linux only")
    works = subprocess.run([*on_virtual_tpu("colab"), "true"], capture_output=True).returncode == 0
    require(works, "the virtual TPU needs cc, unshare, and root or user namespaces")


@pytest.fixture(scope="session")
def shared_kernels(tmp_path_factory):
    """Kernels by host and purpose, started on first use, since importing torch takes seconds."""
    kernels = {}

    def get(host=None, purpose="any"):
        if (host, purpose) not in kernels:
            require_virtual_tpu() if host else require_xla()
            folder = tmp_path_factory.mktemp(host or "cpu")
            kernels[host, purpose] = Kernel(folder, on_virtual_tpu(host) if host else ())
        return kernels[host, purpose]

    yield get
    for kernel in kernels.values():
        kernel.close()


def borrow(kernel, tmp_path):
    kernel.folder = tmp_path
    kernel.run(f"%cd -q {tmp_path}")
    yield kernel
    kernel.reset()


@pytest.fixture
def kernel(shared_kernels, tmp_path):
    """A kernel on CPU with no variables, in an empty directory."""
    yield from borrow(shared_kernels(), tmp_path)


@pytest.fixture
def kaggle(shared_kernels, tmp_path):
    """The same on a virtual Kaggle TPU."""
    yield from borrow(shared_kernels("kaggle"), tmp_path)


@pytest.fixture
def four_chips(shared_kernels, tmp_path):
    """The same on a virtual TPU v5p, for TorchTPU."""
    yield from borrow(shared_kernels("v5p-8"), tmp_path)


@pytest.fixture
def frameworks(shared_kernels, tmp_path):
    """The same on CPU for Lightning and transformers, which would slow every later fork."""
    yield from borrow(shared_kernels(purpose="frameworks"), tmp_path)


@pytest.fixture
def new_kernel(tmp_path):
    """Starts kernels that a test may damage, all in one directory."""
    kernels = []

    def start(host=None, **options):
        require_virtual_tpu() if host else require_xla()
        kernels.append(Kernel(tmp_path, on_virtual_tpu(host) if host else (), **options))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The machine of the notebooks that run in this process. See tests/in_process.py."""
    from tests import in_process  # It imports torch, which must wait for the variables above.

    return in_process.Host(tmp_path, monkeypatch)


@pytest.fixture
def folder(host):
    """Where the user's modules are. Those of the tests do not count as such."""
    return host.folder


@pytest.fixture
def notebook(folder):
    from tests.in_process import Notebook

    return Notebook(folder)
