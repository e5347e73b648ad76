"""What the account of a run's time costs, and whether its advice helps."""

import statistics

from benchmarks.measuring import Figures, new_kernel
from tests.slow_cells import CASES, FRAMEWORK_CASES, SETUP

_STEP_SECONDS = 0.02
LOOP = """
def microseconds():
    model = nn.Linear(16, 3).to('xla')
    optimizer, times = torch.optim.SGD(model.parameters(), 0.01), []
    for x in DataLoader(torch.ones(300, 16)):
        optimizer.zero_grad()
        model(x.to('xla')).sum().backward()
        optimizer.step()
        torch_xla.sync(wait=True)
        times.append(time.perf_counter())
    return float(torch.tensor(times, dtype=torch.float64).diff().quantile(0.25)) * 1e6
"""
SAMPLING = """
import threading
thread = next(own for own in threading.enumerate() if own.name == 'xla_magic clock')
clock = time.pthread_getcpuclockid(thread.ident)
before = time.clock_gettime(clock)
time.sleep(5)
share = (time.clock_gettime(clock) - before) / 5
"""


def accounting() -> Figures:
    """A step so small that our part stands out, in turns in a rank and in a kernel without us."""
    with new_kernel() as ours, new_kernel(ours=False) as plain:
        ours.run(SETUP + LOOP)
        plain.run(SETUP + LOOP)
        extra = []
        for _ in range(15):
            ours.run("%%xla_spawn -n 1 --keep --display none --out own\nown = microseconds()")
            extra.append(ours.value("own") - plain.value("microseconds()"))
        each = statistics.median(extra)
        yield (
            "the account and the checks, in each step",
            f"{each:.0f} µs, {each / 1e6 / _STEP_SECONDS:.2%} of 20 ms",
        )
        ours.run(f"%%xla_spawn -n 1 --keep --display none --out share{SAMPLING}")
        yield "sampling the stack", f"{ours.value('share'):.2%} of a core"


def advice() -> Figures:
    """Each cell with a planted cause, before and after the fix that the profile gives."""
    with new_kernel() as kernel:
        kernel.run(SETUP)
        for name, case in (CASES | FRAMEWORK_CASES).items():
            seconds = []
            for is_slow in (True, False):
                kernel.run(case.cell(is_slow=is_slow))
                seconds.append(kernel.value("xla_magic.last_run().ranks[0].profiled.seconds"))
            slow, fast = seconds
            yield name, f"{slow:.1f} s, then {fast:.1f} s ({slow / fast:.1f} times as fast)"
