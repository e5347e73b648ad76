"""Advice for known errors, and a short form of those that run to hundreds of lines."""

import re

from xla_magic.integrations import registry

BUSY = r"Device or resource busy|Couldn't open (iommu group|device)|TPU is already in use"
MESH = r"Mesh build failed"
LOST_PEER = (
    r"Connection (closed|reset) by peer|Socket closed|gloo/transport|Failed to recv, got 0 bytes"
    r"|remote process exited|connectFullMesh failed|NCCL communicator was aborted"
)

TABLE = (
    (
        r"RESOURCE_EXHAUSTED|Ran out of memory in memory space|rror allocating device buffer",
        "The device is out of memory. Use a smaller batch or bfloat16, or shard the model with "
        "FSDP. With torch_xla, also check that each step ends in a sync.",
    ),
    (
        r"CUDA out of memory",
        "The GPU is out of memory. Use a smaller batch or bfloat16, and free what the notebook "
        "itself holds on it.",
    ),
    (
        r"this machine has no GPU|Found no NVIDIA driver|Torch not compiled with CUDA",
        "Write .to(device) in place of .cuda() or .to('cuda'). Each rank is given its `device`.",
    ),
    (
        r"device-side assert triggered",
        "An index or a label is probably out of range. --device cpu shows which, at its line.",
    ),
    (
        r"(attribute|import name) 'get_ordinal'",
        "xm.get_ordinal was removed in torch_xla 2.7. Use `rank`, or xr.global_ordinal().",
    ),
    (
        r"(attribute|import name) 'xrt_world_size'",
        "xm.xrt_world_size was removed in torch_xla 2.7. Use `world_size`, or xr.world_size().",
    ),
    (
        r"`fused=True` requires all the params",
        "XLA has no fused optimizers. Drop fused=True, or pass optim='adamw_torch'.",
    ),
    (
        BUSY,
        "Another process holds the TPU, or has just been killed. %xla_doctor shows who.",
    ),
    (
        MESH,
        "These chips do not form a grid that libtpu accepts. Use all of them, or --nprocs 1.",
    ),
    (
        r"No \w+ device found",
        "libtpu found no chip that it can drive. Run %xla_doctor: libtpu may be too old for this "
        "TPU, or a container may lack /dev/vfio or /dev/accel*. To go on here, use --device cpu.",
    ),
    (
        r"libtpu multi-process lockfile",
        "Another user's process may hold the TPU. If none does, remove /tmp/libtpu_lockfile.",
    ),
    (
        r"Expected \d+ worker addresses|Mesh shape .* should be length 3",
        "A TPU_* variable contradicts the launch. Do not set TPU_PROCESS_* in the cell.",
    ),
    (
        r"Failed to establish SliceBuilder grpc channel",
        "A host of the slice did not start, or libtpu does not match torch_xla. Run %xla_doctor.",
    ),
    (
        r"InitializeComputationClient\(\) can only be called once",
        "The TPU failed to open before this. The first error in the log is the cause.",
    ),
    (
        r"libtpu not found",
        "libtpu is not installed. %xla_doctor gives the pip line for the one that fits.",
    ),
    (
        r"Cannot replicate if number of devices|Runtime is already initialized",
        "The cell already runs on every core. Call the function directly, with no launcher.",
    ),
    (
        r"_XLAC.*undefined symbol",
        "torch and torch_xla do not match. %xla_doctor gives the pip line.",
    ),
    (
        r"libpython.*cannot open shared object",
        "torch_xla needs Python's shared library. Add its folder to LD_LIBRARY_PATH.",
    ),
    (
        r"device type at start of device string: tpu",
        "These ranks have no `tpu` device. Write `device`, which each rank is given.",
    ),
    (
        r"Input tensor is not an XLA tensor|Expected XLA tensor"
        r"|found at least two devices, (tpu:0 and cpu|cpu and tpu)",
        "A tensor or the model is still on the CPU. Move it with .to(device).",
    ),
    (
        r"Default process group has not been initialized",
        "Give DistributedSampler `world_size` and `rank`, or call "
        "dist.init_process_group('xla', init_method='xla://') first.",
    ),
    (
        r"Weights only load failed(?s:.*)mesh_reduce",
        "xm.mesh_reduce takes tensors and plain Python values. Convert NumPy's with .item().",
    ),
    (
        r"insufficient shared memory|unable to (allocate|write to).*(shm|shared memory|/torch_)"
        r"|/dev/shm is probably full",
        "DataLoader workers pass batches through /dev/shm. Use num_workers=0, or enlarge it.",
    ),
    (
        r"ran out of memory and killed it",
        "Every rank holds its own model and data. Use fewer ranks, or load a shard on each.",
    ),
    (
        r"kaggle_secrets|google[./]colab",
        "Secrets can be read only in the notebook. Read them in an ordinary cell, into a variable "
        "or os.environ, and the ranks get them from there.",
    ),
    (
        r"Number of device IDs \(\d+\) must match",
        "A device count from an ordinary cell may be the kernel's own. Call "
        "xr.global_runtime_device_count() in the %%xla_spawn --spmd cell.",
    ),
    (r"^BdbQuit", "You quit the debugger. `c` would have let the rank go on."),
    *registry.ADVICE,
)
_SIZE = r"([\d.]+[BKMGT])i?B?"
_COMPILING = re.compile(rf"Ran out of memory in memory space (\w+)\. Used {_SIZE} of {_SIZE}")
_RUNNING = re.compile(
    rf"Attempting to (?:allocate|reserve) {_SIZE}.*?There are {_SIZE} free", re.DOTALL
)
_TENSOR = re.compile(
    rf"^ *\d+\. Size: {_SIZE}\n(?: *Operator: .*\n)? *Shape: (\w+\[[\d,]*\])", re.MULTILINE
)


def for_text(text: str) -> list[str]:
    return [advice for pattern, advice in TABLE if re.search(pattern, text, re.MULTILINE)]


def memory_summary(text: str) -> list[str]:
    """Sum up XLA's report of too little memory. For any other error, give no lines."""
    if match := _COMPILING.search(text):
        space = "the chip" if match[1] == "hbm" else f"the chip's {match[1]}"
        reason = f"the graph needs {_spelt(match[2])}, and {space} has {_spelt(match[3])}"
    elif match := _RUNNING.search(text):
        reason = f"{_spelt(match[1])} more is needed, and {_spelt(match[2])} is free"
    else:
        return []
    lines = [f"Out of device memory: {reason}."]
    if largest := [f"{shape} ({_spelt(size)})" for size, shape in _TENSOR.findall(text)[:3]]:
        lines.append(f"The largest tensors: {', '.join(largest)}.")
    return lines


def _spelt(size: str) -> str:
    """Turn XLA's `1.5G` into `1.5 GiB`."""
    unit = "B" if size[-1] == "B" else f"{size[-1]}iB"
    return f"{size[:-1]} {unit}"
