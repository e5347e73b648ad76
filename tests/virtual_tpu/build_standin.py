"""Compiles the stand-in for libtpu, once for each version of its sources."""

import hashlib
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path.home() / ".cache" / "virtual-tpu"
PLUGIN_VERSION = "0.0.1"
COMMUNICATOR = "3xla3cpu21InProcessCommunicator"
SYMBOLS = {
    "PLUGIN_VTABLE": f"_ZTVN{COMMUNICATOR}E",
    "PLUGIN_ALL_REDUCE": f"_ZN{COMMUNICATOR}9AllReduceE",
    "PLUGIN_REDUCE_SCATTER": f"_ZN{COMMUNICATOR}13ReduceScatterE",
    "PLUGIN_ALL_GATHER": f"_ZN{COMMUNICATOR}9AllGatherE",
    "PLUGIN_ALL_TO_ALL": f"_ZN{COMMUNICATOR}8AllToAllE",
    "PLUGIN_PERMUTE": f"_ZN{COMMUNICATOR}17CollectivePermuteE",
}


def build_standin() -> dict[str, str]:
    """Gives the variables that name the stand-in and OpenXLA's CPU plugin."""
    package = distribution("xla-cpu-pjrt")
    if package.version != PLUGIN_VERSION:
        sys.exit(f"collectives.c fits xla-cpu-pjrt {PLUGIN_VERSION}, not {package.version}.")
    folder = Path(package.locate_file("xla_plugins/xla_cpu_pjrt"))
    plugin = folder / "xla_cpu_pjrt.so"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]"))))
    library = CACHE / f"libtpu-{digest.hexdigest()[:12]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-pthread", "-I", folder / "include", *address_macros(plugin)]
        subprocess.run(["cc", *flags, *HERE.glob("*.c"), "-o", partial, "-ldl"], check=True)
        partial.replace(library)
    return {"TPU_LIBRARY_PATH": str(library), "VIRTUAL_TPU_PLUGIN": str(plugin)}


def address_macros(plugin: Path) -> list[str]:
    """Where the plugin has what collectives.c replaces. It exports none of it, so dlsym fails."""
    table = subprocess.check_output(["nm", "--no-sort", "--defined-only", plugin], text=True)
    rows = [line.split() for line in table.splitlines() if COMMUNICATOR in line]
    return [
        f"-D{macro}=0x{address}"
        for macro, prefix in SYMBOLS.items()
        for address, _, name in rows
        if name.startswith(prefix)
    ]
