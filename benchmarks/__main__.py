"""python -m benchmarks [NAME ...]"""

import os
import platform
import sys

from benchmarks import (
    data_parallel,
    drawing,
    extension,
    launching,
    load,
    models,
    pods,
    saving,
    shards,
    state,
    timing,
    verifying,
)

BENCHMARKS = {
    "warm": launching.warm_launch,
    "others": launching.other_launchers,
    "first": launching.first_result,
    "kept": launching.kept_ranks,
    "parallel": launching.side_by_side,
    "stopping": launching.stopping,
    "ordinary": extension.ordinary_cells,
    "helpers": extension.helpers_memory,
    "crowded": state.crowded_notebook,
    "frame": state.large_frame,
    "unchanged": state.unchanged_model,
    "array": lambda: load.large_array(512),
    "array-2g": lambda: load.large_array(2048),
    "array-ipyparallel": load.pushed_array,
    "model": models.there_and_back,
    "loop": load.training_loop,
    "accounting": timing.accounting,
    "advice": timing.advice,
    "checkpoint": saving.pause,
    "checkpoint-spmd": shards.pause,
    "data-parallel": data_parallel.step_time,
    "verify": verifying.quick_start,
    "flood": load.output_flood,
    "drawing": drawing.million_points,
    "binder": load.quick_start_memory,
    "pods": pods.scale,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"No benchmark is named {min(unknown)}. There are: {', '.join(BENCHMARKS)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in names or BENCHMARKS:
        print(f"\n{name}")
        for label, figure in BENCHMARKS[name]():
            print(f"  {label:58} {figure}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
