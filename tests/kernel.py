"""A real ipykernel to drive, as a front end would."""

import ast
import contextlib
import os
import queue
import re
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ROOT = Path(__file__).resolve().parent.parent
OFFLINE = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-8", "HF_HUB_OFFLINE": "1"}
FOR_TINY_GRAPHS = {
    # Left unoptimized, they compile in a tenth of the time.
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1",
    # Else each rank generates oneDNN's code for matrix products, a quarter of a short training.
    "TENSORFLOW_USE_CUSTOM_CONTRACTION_KERNEL": "false",
}
PATIENCE = float(os.environ.get("XLA_MAGIC_TEST_SECONDS", 200))
WIDGET = "application/vnd.jupyter.widget-view+json"
# A module of the test's folder goes, since the next test may write one of the same name.
# %reset collects garbage, which takes a second unless torch's objects are frozen.
RESET = """import os, sys, xla_magic.client.session
for name in list(os.environ):
    if name.startswith("XLA_MAGIC_") and name not in {settings}:
        del os.environ[name]
%xla_stop
session = xla_magic.client.session.current()
for handle in session.runs.unjoined:
    handle.join()
session.runs.last = session.resources.last_kept = None
for name, module in list(sys.modules.items()):
    if str(getattr(module, "__dict__", {{}}).get("__file__")).startswith({folder!r}):
        del sys.modules[name]
%reset -f
import xla_magic
__import__("gc").freeze()"""


def on_virtual_tpu(host):
    return [sys.executable, str(ROOT / "tests/virtual_tpu/host.py"), host]


def eventually(condition, seconds=20):
    """Wait for a state that another process brings about. Gives the condition's last value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Cell:
    """What one execution sent to the front end."""

    id: str
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0
    messages: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def of_type(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def outputs(self):
        """The MIME bundles that a saved notebook would hold."""
        shown = {}
        for message in self.of_type("display_data", "update_display_data", "execute_result"):
            shown[message.get("transient", {}).get("display_id") or len(shown)] = message["data"]
        return list(shown.values())

    @property
    def printed(self):
        return "".join(message["text"] for message in self.of_type("stream"))

    @property
    def text(self):
        return self.printed + "\n".join(bundle.get("text/plain", "") for bundle in self.outputs)

    @property
    def html(self):
        return "".join(bundle.get("text/html", "") for bundle in self.outputs)

    @property
    def error_name(self):
        return next((message["ename"] for message in self.of_type("error")), None)

    @property
    def error(self):
        lines = [line for message in self.of_type("error") for line in message["traceback"]]
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


class Kernel:
    collects_rarely = False
    """Collecting garbage takes a fifth of the time of importing torch. Benchmarks leave it on."""

    def __init__(self, folder, prefix=(), env=None, python=sys.executable, load=True):
        self.folder = Path(folder)
        argv = [*prefix, python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # Sockets in the file system reach a kernel in a network namespace of its own.
        sockets = f"/tmp/xla-magic-test-{os.urandom(4).hex()}"
        self.manager = KernelManager(transport="ipc", ip=sockets)
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python", display_name="test")
        own = {"IPYTHONDIR": f"{folder}/.ipython", "XDG_CACHE_HOME": f"{folder}/.cache"}
        env = {**os.environ, **OFFLINE, **own, **(env or {})}
        self._settings = [name for name in env if name.startswith("XLA_MAGIC_")]
        self.manager.start_kernel(cwd=folder, env=env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.pid = self.value("__import__('os').getpid()")
        if self.collects_rarely:
            self.run("__import__('gc').set_threshold(100_000)")
        if load:
            self.run("%load_ext xla_magic\nimport xla_magic")

    def start(self, code, allow_stdin=True):
        return Cell(self.client.execute(code, allow_stdin=allow_stdin, stop_on_error=False))

    def finish(self, cell, answers=(), seconds=PATIENCE):
        answers = list(answers)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                message = self.client.get_iopub_msg(0.05)
            except queue.Empty:
                with contextlib.suppress(queue.Empty):
                    cell.prompts.append(self.client.get_stdin_msg(0)["content"]["prompt"])
                    assert answers, f"unanswered: {cell.prompts}\n{cell.text}"
                    self.client.input(answers.pop(0))
                continue
            if message["parent_header"].get("msg_id") != cell.id:
                continue
            if message["content"].get("execution_state") == "idle":
                cell.seconds = time.monotonic() - cell.began
                while self.client.get_shell_msg(10)["parent_header"]["msg_id"] != cell.id:
                    pass
                return cell
            cell.messages.append(message)
        self.interrupt()
        raise AssertionError(f"The cell hung.\n{cell.text}")

    def attempt(self, code, answers=(), allow_stdin=True):
        return self.finish(self.start(code, allow_stdin), answers)

    def run(self, code, answers=()):
        cell = self.attempt(code, answers)
        assert not cell.error_name, f"{cell.text}\n{cell.error}"
        return cell

    def fail(self, code, name="SpawnError", **options):
        cell = self.attempt(code, **options)
        assert cell.error_name == name, f"{cell.text}\n{cell.error}"
        return cell

    def value(self, expression):
        streams = self.run(f"print(repr(({expression})))").of_type("stream")
        printed = "".join(message["text"] for message in streams if message["name"] == "stdout")
        return ast.literal_eval(printed.splitlines()[-1])

    def interrupt(self):
        os.killpg(os.getpgid(self.pid), signal.SIGINT)

    def wait_for(self, *names):
        """Wait until the running cell has made these files."""
        assert eventually(lambda: all((self.folder / name).exists() for name in names), 120), names

    def descendants(self):
        return [child for child in psutil.Process(self.pid).children(True) if is_alive(child.pid)]

    def reset(self):
        """Leave nothing of this test for the next one that shares the kernel."""
        self.run(RESET.format(folder=f"{self.folder}/", settings=self._settings))

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
