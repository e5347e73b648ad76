"""The backends, and the choice among them."""

from xla_magic import phrases
from xla_magic.backends.backend import Backend
from xla_magic.backends.torch_dist.backend import TorchDistBackend
from xla_magic.backends.torch_tpu.backend import TorchTpuBackend
from xla_magic.backends.torch_xla.backend import TorchXlaBackend
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import DeviceName, DeviceRequest, HostFacts

BACKENDS: tuple[Backend, ...] = (TorchXlaBackend(), TorchTpuBackend(), TorchDistBackend())
"""The first that is installed and fits the request is the default."""
FLAG_VALUES = tuple(dict.fromkeys(backend.flag_value for backend in BACKENDS))


def named(name: str) -> Backend:
    return next(backend for backend in BACKENDS if backend.name == name)


def candidates(request: DeviceRequest) -> list[Backend]:
    """List the backends that can do what is asked, or refuse a request that none can."""
    backends = [backend for backend in BACKENDS if request.backend in (None, backend.flag_value)]
    if request.spmd:
        backends = [backend for backend in backends if backend.supports_spmd]
    if not backends:
        able = next(backend for backend in BACKENDS if backend.supports_spmd)
        raise UsageError(
            f"--spmd is a mode of {able.label}, so it needs --backend {able.flag_value}."
        )
    fitting = [backend for backend in backends if request.device in (None, *backend.devices)]
    if not fitting:
        flags = [backend.flag_value for backend in BACKENDS if request.device in backend.devices]
        raise UsageError(
            f"{backends[0].label} does not run on {str(request.device).upper()}. "
            f"Use --backend {phrases.listed(flags, 'or')}, without --spmd."
        )
    return fitting


def choose(request: DeviceRequest, host: HostFacts) -> tuple[Backend, DeviceName]:
    """Choose the first installed backend that fits, or else one whose obstacle will say why not."""
    if request.device:
        wanted = {request.device: True}
    elif host.tpu and not request.backend:
        wanted = {"tpu": True}  # A TPU is never left idle merely because a package is missing.
    elif request.data_parallel and host.gpus == 1 and not (request.backend or request.spmd):
        wanted = {"cuda": True}
    else:
        wanted = {"tpu": bool(host.tpu), "cuda": bool(host.gpus), "cpu": True}
    pairs = []
    for backend in candidates(request):
        pairs += [(backend, device) for device in backend.devices if wanted.get(device)]
    return next((pair for pair in pairs if pair[0].is_available(host.versions)), pairs[0])
