"""What the dashboard costs the kernel at a million points."""

import json
import random
import statistics
import timeit
from pathlib import Path

from benchmarks.measuring import Figures
from xla_magic.protocol import events
from xla_magic.store.run import Run
from xla_magic.views import dashboard
from xla_magic.views.logs import LogTabs


def million_points() -> Figures:
    for ranks in (256, 1):
        run, count = Run(Path("run")), 1_000_000 // ranks // 8
        run.apply(0, None, events.RunBegan(1, "TPU v5e", ranks))
        run.apply(0, None, events.AttemptBegan(-1, 1, "", list(range(ranks))))
        for rank in range(ranks):
            values = {f"metric {n}": [random.random() for _ in range(count)] for n in range(8)}
            steps = {name: list(range(count)) for name in values}
            run.apply(0, rank, events.Logged(values, steps, steps))
            run.apply(0, rank, events.Pulse([events.Bar("train", 5, 10, 1.0)]))
            for line in range(100):
                run.apply(line, rank, events.Output(b"step %d of rank %d\n" % (line, rank)))
        times = timeit.repeat(
            lambda run=run: (
                dashboard.overview(run),
                LogTabs(run, "key", is_live=True).live_logs({}),
            ),
            number=1,
            repeat=9,
        )
        saved = len(json.dumps(dashboard.saved(run, key="key"))) // 1000
        yield (
            f"{ranks} rank(s): a frame, and the saved card",
            f"{statistics.median(times) * 1000:.0f} ms, {saved} kB",
        )
