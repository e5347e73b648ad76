"""Plans plain PyTorch's processes, which need nothing beyond torchrun's variables."""

from collections.abc import Mapping

from xla_magic.backends.backend import Backend, Obstacle
from xla_magic.backends.torch_xla.backend import install_line
from xla_magic.protocol.hosts import DeviceName, HostFacts


class TorchDistBackend(Backend):
    name = "torch_dist"
    flag_value = package = "torch"
    label = "plain PyTorch"
    devices = ("cuda", "cpu")

    def is_available(self, versions: Mapping[str, str]) -> bool:
        return True  # It is the last resort, and the easiest to install.

    def obstacle(self, versions: Mapping[str, str], device: DeviceName) -> Obstacle | None:
        if "torch" in versions:
            return None
        return Obstacle("torch is not installed", "pip install torch")

    def warnings_as_default(self, host: HostFacts) -> list[str]:
        if {"torch_xla", "torch_tpu"} & host.versions.keys():
            return []
        return [
            "torch_xla is not installed, so this runs on plain PyTorch. --backend torch says so "
            f"for good; for XLA: {install_line(has_tpu=bool(host.tpu))}"
        ]

    def may_preload(self, module: str) -> bool:
        return not module.startswith("torch_xla")
