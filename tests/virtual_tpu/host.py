"""Run a command on what looks like a TPU host: python host.py HOST COMMAND [ARG ...]

The command gets private mount and network namespaces with that host's PCI devices, device nodes
and environment, and a stand-in for libtpu. See docs/maintainers/testing.md.

The stand-in reads these when a process opens its chips:
  VIRTUAL_TPU_PAIR_BOUNDS   the only process bounds that two chips accept (v5e and v6e: 1,2,1)
  VIRTUAL_TPU_CHIPS=0       libtpu finds no device, although the PCI bus lists them
  VIRTUAL_TPU_MEMORY_MIB    a device's memory; without it, libtpu reports no figures
  VIRTUAL_TPU_MEET_SECONDS  how long processes wait for each other (30)
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from build_standin import build_standin

INSIDE = "VIRTUAL_TPU_INSIDE"


class Host(NamedTuple):
    accelerator_type: str
    chips: int
    pci_device: str
    chip_bounds: str
    node: str = "/dev/vfio/"
    cores_per_chip: int = 1
    pci_subsystem: str = "0x0000"
    presets: tuple[tuple[str, str], ...] = ()
    nodes_per_chip: int = 1


KAGGLE = (
    ("ISTPUVM", "1"),
    ("KAGGLE_KERNEL_RUN_TYPE", "Interactive"),
    ("PJRT_DEVICE", "TPU"),
    ("TPU_PROCESS_ADDRESSES", "local"),
    ("CLOUD_TPU_TASK_ID", "0"),
)
POD = (("TPU_HOST_BOUNDS", "1,1,2"), ("TPU_WORKER_HOSTNAMES", "127.0.0.2,127.0.0.3"))
SECOND_WORKER = ("TPU_WORKER_ID", "1")
V5E_AND_V6E = ("0x0063", "0x006f")
HOSTS = {
    "kaggle": Host("v5litepod-8", 8, "0x0063", "2,4,1", presets=KAGGLE),
    # Colab announces a 2x2 host although it has one chip.
    "colab": Host("v5e-1", 1, "0x0063", "2,2,1", presets=(("COLAB_TPU_1VM", "1"),)),
    "v2-8": Host("v2-8", 4, "0x0027", "2,2,1", "/dev/accel", 2, "0x004e"),
    "v3-8": Host("v3-8", 4, "0x0027", "2,2,1", "/dev/accel", 2, "0x004f"),
    "v4-8": Host("v4-8", 4, "0x005e", "2,2,1", "/dev/accel"),
    "v5p-8": Host("v5p-8", 4, "0x0062", "2,2,1"),
    # Each of a 7x chip's two cores is a PCI function of its own.
    "7x-8": Host("tpu7x-8", 8, "0x0076", "2,2,1", nodes_per_chip=2),
    "v6e-8": Host("v6e-8", 8, "0x006f", "2,4,1"),
    "v4-16": Host("v4-16", 4, "0x005e", "2,2,1", "/dev/accel", presets=POD),
    "v4-16:1": Host("v4-16", 4, "0x005e", "2,2,1", "/dev/accel", presets=(*POD, SECOND_WORKER)),
    "v5p-16": Host("v5p-16", 4, "0x0062", "2,2,1", presets=POD),
    "v5p-16:1": Host("v5p-16", 4, "0x0062", "2,2,1", presets=(*POD, SECOND_WORKER)),
}


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def mount_pci_devices(host: Host) -> None:
    devices = Path("/sys/bus/pci/devices")
    run("mount", "-t", "tmpfs", "pci", devices)
    for chip in range(host.chips):
        device = devices / f"0000:00:{chip + 4:02x}.0"
        device.mkdir()
        (device / "class").write_text("0xff0000\n")
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{host.pci_device}\n")
        (device / "subsystem_device").write_text(f"{host.pci_subsystem}\n")
        (device / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{chip}")


def mount_device_nodes(host: Host) -> None:
    """Replace /dev with a copy that also has the chips, leaving the machine's own untouched."""
    with tempfile.TemporaryDirectory() as staging:
        dev = Path(staging)
        run("mount", "-t", "tmpfs", "dev", dev)
        for name in ("null", "zero", "full", "random", "urandom", "tty", "pts"):
            real = Path("/dev", name)
            (dev / name).mkdir() if real.is_dir() else (dev / name).touch()
            run("mount", "--rbind", real, dev / name)
        # Its own, since TorchTPU keeps compiled programs there that would outlast a test.
        (dev / "shm").mkdir()
        run("mount", "-t", "tmpfs", "shm", dev / "shm")
        (dev / "ptmx").symlink_to("pts/ptmx")
        (dev / "fd").symlink_to("/proc/self/fd")
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            (dev / name).symlink_to(f"/proc/self/fd/{number}")
        for chip in range(host.chips):
            node = dev / f"{host.node.removeprefix('/dev/')}{chip}"
            node.parent.mkdir(exist_ok=True)
            node.touch()
        run("mount", "--move", dev, "/dev")


def raise_loopback() -> None:
    set_flags, up = 0x8914, 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH14x", b"lo", up))


def host_environment(host: Host) -> dict[str, str]:
    return {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": host.accelerator_type,
        "TPU_CHIPS_PER_HOST_BOUNDS": host.chip_bounds,
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "VIRTUAL_TPU_CHIPS": str(host.chips),
        "VIRTUAL_TPU_CORES_PER_CHIP": str(host.cores_per_chip),
        "VIRTUAL_TPU_NODE": host.node,
        "VIRTUAL_TPU_NODES_PER_CHIP": str(host.nodes_per_chip),
        **dict(host.presets),
    }


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in HOSTS:
        sys.exit(f"{__doc__}\nHOST is one of: {', '.join(HOSTS)}")
    if not os.environ.pop(INSIDE, None):
        os.environ.update(build_standin(), **{INSIDE: "1"})
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        # A host started from inside another joins its network, so that pod workers can meet.
        network = [] if "VIRTUAL_TPU_NODE" in os.environ else ["--net"]
        os.execvp("unshare", ["unshare", *as_root, "--mount", *network, sys.executable, *sys.argv])
    host = HOSTS[sys.argv[1]]
    mount_pci_devices(host)
    mount_device_nodes(host)
    raise_loopback()
    os.environ.pop("PJRT_DEVICE", None)
    os.environ.update(host_environment(host))
    if host.pci_device in V5E_AND_V6E:
        os.environ.setdefault("VIRTUAL_TPU_PAIR_BOUNDS", "1,2,1")
    os.execvp(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
