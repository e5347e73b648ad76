"""Large variables, busy training loops and floods of output."""

import concurrent.futures
import json
import statistics
import subprocess
import sys
import time

import nbformat
import psutil

from benchmarks.measuring import (
    IMPORTS,
    MIB,
    START_ENGINES,
    Figures,
    allocated,
    beside,
    in_turns,
    median_seconds,
    new_kernel,
    slower_by,
    timed,
)
from tests.kernel import ROOT, Kernel

_LOOP_PAIRS = 30
TOUCH = "total = int(data[::4096].sum())"
LOOP = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
model, x = model.to(device), torch.randn(128, 64).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def train(steps, log, together):
    began = time.perf_counter()
    for _ in steps:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        log(loss=loss)
        xm.optimizer_step(optimizer) if together else optimizer.step()
        torch_xla.sync()
    xm.rendezvous('end')
    return time.perf_counter() - began
"""


def large_array(size: int) -> Figures:
    if psutil.virtual_memory().available < 6 * size * MIB:
        yield f"{size} MiB", "skipped: too little free memory"
        return
    with new_kernel() as kernel:
        kernel.run(f"import numpy as np\ndata = np.ones({size * MIB}, np.uint8)")
        kernel.run("%%xla_spawn -n 8\ntotal = 0")
        time.sleep(2)
        before = allocated()
        hold = "open(str(rank), 'w')\nimport time; time.sleep(600)"
        kernel.run(f"%%xla_spawn -n 8 --background\n{TOUCH}\n{hold}")
        kernel.wait_for(*"01234567")
        copies = (allocated() - before) / size / MIB
        kernel.run("%xla_stop")
        yield f"{size} MiB: memory for eight ranks", f"{copies:.2f} copies"
        spawn = "%%xla_spawn -n 8\n"
        # A virtual machine gives idle pages back to its host. A first copy takes them again.
        copy = "data.copy()[0];"
        contenders = {
            "one memory copy": timed(kernel, copy, 1, after=copy),
            "each rank reads every page": timed(kernel, spawn + TOUCH, 1, after="data[-1] += 1"),
            "the same, unchanged since the last run": timed(kernel, spawn + TOUCH, 1),
            "unchanged, and each rank reads one page": timed(kernel, spawn + "x = data[0]", 1),
            "a cell without the array": timed(kernel, spawn + "x = 0", 1),
        }
        seconds = in_turns(*contenders.values(), turns=7)
    for label, own in zip(contenders, seconds, strict=True):
        yield f"{size} MiB: {label}", beside(own, seconds[0])


def pushed_array() -> Figures:
    """It needs about 12 GB of memory."""
    with new_kernel(ours=False) as kernel:
        kernel.run(f"{START_ENGINES}\nimport numpy as np\ndata = np.ones({512 * MIB}, np.uint8)")
        kernel.run("%px import numpy")
        before = allocated()
        seconds = kernel.run(f"client[:].push({{'data': data}}, block=True)\n%px {TOUCH}").seconds
        yield (
            "512 MiB: ipyparallel",
            f"{seconds:.2f} s, {(allocated() - before) / 512 / MIB:.1f} copies",
        )


def training_loop() -> Figures:
    """Two kernels take turns: one watched in full, and one with no monitor, bar, log or view."""
    with new_kernel() as bare, new_kernel() as watched:
        sides = {
            bare: ("--no-monitor --display none", "range({}), lambda loss: None"),
            watched: ("--display widget", "tqdm(range({})), xla_magic.log"),
        }
        for kernel in sides:
            kernel.run(f"{IMPORTS}import time, torch_xla.core.xla_model as xm")
            kernel.run("from tqdm.auto import tqdm")
        for label, steps, together in (("all-reduce", 40, True), ("no collective", 160, False)):
            times: dict[Kernel, list[float]] = {kernel: [] for kernel in sides}
            for turn in range(_LOOP_PAIRS):
                for kernel in list(sides)[:: -1 if turn % 2 else 1]:
                    flags, arguments = sides[kernel]
                    if turn % 10 == 0:  # Each set of ranks has a speed of its own.
                        kernel.run("%xla_stop")
                        warm_up = f"train({arguments.format(5)}, {together})"
                        kernel.run(f"%%xla_spawn -n 8 --keep {flags}{LOOP}{warm_up}")
                    call = f"train({arguments.format(steps)}, {together})"
                    kernel.run(f"%%xla_spawn --keep --out seconds {flags}\nseconds = {call}")
                    times[kernel].append(kernel.value("seconds"))
            step = statistics.median(times[bare]) / steps * 1000
            yield f"{label}, {step:.0f} ms a step: watched in full", slower_by(*times.values())


def output_flood() -> Figures:
    lines = "for n in range({}): print('step', n, 'of rank', rank)"
    discard = "import os\nos.dup2(os.open(os.devnull, os.O_WRONLY), 1)\n"
    with new_kernel() as kernel:
        base = median_seconds(
            kernel, f"%%xla_spawn -n 8 --display none\n{discard}{lines.format(20_000)}", 3
        )
        yield "8 x 20,000 lines, discarded", f"{base:.2f} s"
        for mode in ("widget", "html", "text"):
            code = f"%%xla_spawn -n 8 --display {mode}\n{lines.format(20_000)}"
            seconds, cell = median_seconds(kernel, code, 3), kernel.run(code)
            saved = len(json.dumps([cell.outputs, cell.printed])) // 1000
            yield (
                f"--display {mode}",
                f"{seconds:.2f} s, {len(cell.messages)} messages, {saved} kB saved",
            )
        process = psutil.Process(kernel.pid)
        for label, body in (
            ("ten times that", lines.format(200_000)),
            ("one 100 MB line", "print('x' * 10**8 * (rank == 0))"),
        ):
            time.sleep(1)
            before = process.memory_info().rss
            cell = kernel.run(f"%%xla_spawn -n 8\n{body}")
            grown = (process.memory_info().rss - before) / MIB
            rate = len(cell.messages) / cell.seconds
            yield label, f"{cell.seconds:.2f} s, {rate:.0f} messages/s, kernel {grown:+.0f} MiB"


def quick_start_memory() -> Figures:
    """What Binder's limit counts: all that Jupyter, the kernel and the ranks have allocated."""
    example = nbformat.read(ROOT / "examples/quickstart.ipynb", 4)
    before = peak = allocated()
    jupyter = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    server = subprocess.Popen(jupyter, stderr=subprocess.DEVNULL)
    with new_kernel(ours=False) as kernel, server:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            cells = [cell.source for cell in example.cells if cell.cell_type == "code"]
            running = pool.submit(lambda: [kernel.run(cell) for cell in cells])
            while concurrent.futures.wait([running], 0.05).not_done:
                peak = max(peak, allocated())
        server.terminate()
        running.result()
    yield "the quick start's peak, with JupyterLab", f"{(peak - before) / MIB:,.0f} MiB"
