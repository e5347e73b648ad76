"""What a run asks of the hardware."""

from xla_magic.protocol.hosts import DeviceName
from xla_magic.protocol.messages import Message


class DeviceRequest(Message):
    """Holds the flags of these names. None leaves the choice to what the hosts have."""

    nprocs: int | None = None
    device: DeviceName | None = None
    backend: str | None = None
    spmd: bool = False
    data_parallel: bool = False
    parallel: bool = False
