"""Does for a Ray node what ssh does for a host: runs a command there on our stdin and stdout.

With no arguments it lists the nodes. It is a process of its own, so Ray stays out of the kernel.
"""

import json
import os
import sys
import threading
from typing import Any


def main() -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import ray

    ray.init(os.environ.get("RAY_ADDRESS", "auto"), log_to_driver=False, logging_level="ERROR")
    if len(sys.argv) == 1:
        nodes = [_describe(node) for node in ray.nodes() if node["Alive"]]
        output.write(json.dumps(sorted(nodes, key=lambda node: node["address"])).encode())
        output.close()
        return
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class Command:
        """Defined here so that it is sent by value: the node has no xla_magic yet."""

        def __init__(self, command: str) -> None:
            import subprocess
            import tempfile

            self.errors = tempfile.TemporaryFile()  # noqa: SIM115  Lives as long as the actor.
            self.process: Any = subprocess.Popen(
                command,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.errors,
                start_new_session=True,
            )

        def write(self, data: bytes) -> None:
            self.process.stdin.write(data)
            self.process.stdin.flush()

        def read(self) -> Any:
            return self.process.stdout.read1(1 << 20)

        def complaint(self) -> str:
            self.errors.seek(0)
            return self.errors.read().decode(errors="replace")

    node, command = sys.argv[1:]
    actor = (
        ray.remote(Command)
        .options(
            num_cpus=0,
            max_concurrency=2,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            # Else Ray rewrites the variables that describe the slice.
            runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1"}},
        )
        .remote(command)
    )

    def forward() -> None:
        try:
            while data := os.read(0, 1 << 20):
                ray.get(actor.write.remote(data))
        except ray.exceptions.RayError:
            return  # The other direction says why.
        os._exit(0)

    threading.Thread(target=forward, daemon=True).start()
    try:
        while data := ray.get(actor.read.remote()):
            output.write(data)
            output.flush()
        sys.stderr.write(ray.get(actor.complaint.remote()))
    except ray.exceptions.RayError as error:
        sys.stderr.write(f"{type(error).__name__}: the Ray node is gone\n")
    os._exit(1)


def _describe(node: dict[str, Any]) -> dict[str, Any]:
    resources = node["Resources"]
    usual = ("CPU", "GPU", "TPU", "memory", "object_store_memory", "node:", "accelerator_type:")
    # Without a label, a slice shows only as a resource that bears its name.
    named = min((name for name in resources if not name.startswith(usual)), default="")
    return {
        "id": node["NodeID"],
        "address": node["NodeManagerAddress"],
        "cores": resources.get("CPU", 0),
        "chips": resources.get("TPU", 0),
        "slice": node.get("Labels", {}).get("ray.io/tpu-slice-name", named),
    }
