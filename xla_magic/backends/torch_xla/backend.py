"""Checks that torch_xla can run, and plans its processes."""

import dataclasses
import math
import platform
import shlex
import sys
from collections.abc import Mapping

from xla_magic.backends.backend import Backend, Kernel, KernelGuard, Obstacle
from xla_magic.backends.topology import Topology, as_text
from xla_magic.backends.torch_xla.kernel_guard import XlaKernelGuard
from xla_magic.machine.facts import minor, release
from xla_magic.protocol.hosts import DeviceName, HostFacts, ProcessPlan

_NEWEST = "2.9.0"
_LIBTPU_FOR = {"2.6": "0.0.7", "2.7": "0.0.11", "2.8": "0.0.17", "2.9": "0.0.21"}


def loads_its_cache(version: str) -> bool:
    """Say whether the persistent cache works. From 2.7 on, each hit fails and compiles again."""
    return release(version) < (2, 7)


class TorchXlaBackend(Backend):
    name = label = package = "torch_xla"
    flag_value = "xla"
    devices = ("tpu", "cpu")
    supports_spmd = supports_trace = shares_a_host = True
    startup_lines = rb"[W\d].* GSPMD sharding propagation is going to be deprecated"

    def is_available(self, versions: Mapping[str, str]) -> bool:
        # Installing TorchTPU leaves torch_xla behind with a torch that does not fit.
        is_displaced = minor(versions.get("torch", "")) != minor(versions.get(self.package, ""))
        return self.package in versions and not (is_displaced and "torch_tpu" in versions)

    def requirements(self, version: str, *, has_tpu: bool) -> list[str]:
        if not has_tpu:
            return [f"torch_xla=={version}"]
        # The extra `tpu` pins a libtpu that has no wheel for Python 3.13. Later patches do.
        if libtpu := _LIBTPU_FOR.get(minor(version)):
            return [f"torch_xla=={version}", f"libtpu=={libtpu}.*"]
        return [f"torch_xla[tpu]=={version}"]

    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        torch = versions.get("torch", "")
        xla = versions.get("torch_xla")
        if not xla and (sys.platform, platform.machine()) != ("linux", "x86_64"):
            why = "torch_xla is not installed, and exists for x86-64 Linux only"
            return Obstacle(why, "--backend torch")
        if "torch_tpu" in versions and not self.is_available(versions):
            why = "torch_xla cannot run beside TorchTPU, which needs a later torch"
            return Obstacle(why, "--backend torch, without --spmd")
        if not xla:
            return Obstacle("torch_xla is not installed", install_line(has_tpu=device == "tpu"))
        if minor(torch) != minor(xla):
            actual = f"torch {torch} is installed" if torch else "torch is not installed"
            why = f"torch_xla {xla} needs torch {minor(xla)}, but {actual}"
            return Obstacle(why, f'pip install "torch=={minor(xla)}.*"')
        return None

    def risks(self, host: HostFacts) -> list[Obstacle]:
        versions = host.versions
        risks = []
        if "tensorflow" in versions and "torch_xla" in versions:
            fix = "pip uninstall -y tensorflow && pip install tensorflow-cpu"
            risks.append(Obstacle("tensorflow can take the TPU from torch_xla", fix))
        wanted = _LIBTPU_FOR.get(minor(versions.get("torch_xla", "")))
        installed = versions.get("libtpu", "none")
        is_used = host.tpu and "TPU_LIBRARY_PATH" not in host.environment.env
        if wanted and is_used and installed.split(".")[:3] != wanted.split("."):
            why = f"torch_xla expects libtpu {wanted}, but {installed} is installed"
            risks.append(Obstacle(why, f'pip install "libtpu=={wanted}.*"'))
        return risks

    def on_tpu(self, plan: ProcessPlan, topology: Topology) -> ProcessPlan:
        task = plan.host * plan.siblings + plan.index
        if plan.spmd:
            process_bounds = topology.host_bounds
            chip_bounds = topology.chip_bounds
        else:
            process_bounds = topology.bounds
            chip_bounds = (1, 1, 1)
        # libtpu counts chips here, though a 7x chip has two nodes.
        first_chip = (topology.first_node or 0) + plan.index
        visible = range(first_chip, first_chip + math.prod(chip_bounds))
        is_whole_host = plan.spmd and topology.nodes == len(topology.tpu.nodes)
        env = {
            "TPU_PROCESS_BOUNDS": as_text(process_bounds),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": as_text(chip_bounds),
            "TPU_PROCESS_ADDRESSES": ",".join(topology.addresses),
            "TPU_PROCESS_PORT": topology.addresses[task].rpartition(":")[2],
            "TPU_VISIBLE_CHIPS": None if is_whole_host else ",".join(map(str, visible)),
            "CLOUD_TPU_TASK_ID": str(task),
            **topology.without_other_hosts(),
        }
        if topology.first_node is not None:
            env["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
        return dataclasses.replace(plan, env=env, rank=None)

    def on_cpu_or_gpu(self, plan: ProcessPlan, devices: int) -> ProcessPlan:
        return dataclasses.replace(plan, env={"CPU_NUM_DEVICES": str(devices)})

    def environment_when_unused(self) -> dict[str, str]:
        # Else accelerate and transformers choose XLA wherever it is installed.
        return {"USE_TORCH_XLA": "0"}

    def guard_kernel(self, kernel: Kernel) -> KernelGuard:
        return XlaKernelGuard(kernel)


def install_line(*, has_tpu: bool) -> str:
    needed = TorchXlaBackend().requirements(_NEWEST, has_tpu=has_tpu)
    return shlex.join(["pip", "install", f"torch=={_NEWEST}", *needed])
