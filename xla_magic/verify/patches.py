"""The patches of --verify. They are applied in its own ranks, and never in a fork server."""

from xla_magic.integrations.lightning import LIGHTNING
from xla_magic.patches.catalog import TORCH, XLA

_RANKS = "record steps for --verify"
_PLAIN = "run the plain process of --verify"
_FUNCTIONAL = "torch.nn.functional"

STEPS = TORCH.patch(_RANKS, "torch", effect="optimizer hooks and a TorchFunctionMode")
BATCHES = TORCH.patch(_RANKS, "torch.utils.data", "DataLoader.__iter__")
CLIPPING = TORCH.patch(_RANKS, "torch.nn.utils", "clip_grad_norm_")
PRECISION = TORCH.patch(_RANKS, "torch", "set_float32_matmul_precision")
DROPOUT = TORCH.patch(_RANKS, _FUNCTIONAL, "dropout dropout1d dropout2d dropout3d")
ATTENTION = TORCH.patch(_RANKS, _FUNCTIONAL, "scaled_dot_product_attention")
BATCH_NORM = TORCH.patch(_RANKS, _FUNCTIONAL, "batch_norm")
SYNC_BATCH_NORM = TORCH.patch(_RANKS, "torch.nn", "SyncBatchNorm.forward")
LENGTH = TORCH.patch(_PLAIN, "torch.utils.data", "DataLoader.__len__")
GROUP = TORCH.patch(_PLAIN, "torch.distributed", "init_process_group")
GATHER = TORCH.patch(_PLAIN, "torch.distributed", "all_gather")
_XM = "torch_xla.core.xla_model"
XLA_REDUCE = XLA.patch(_PLAIN, _XM, "all_reduce")
_MOVES = "all_gather collective_broadcast send_cpu_data_to_device optimization_barrier_"
XLA_MOVES = XLA.patch(_PLAIN, _XM, _MOVES)
XLA_SHARDING = XLA.patch(_PLAIN, "torch_xla.distributed.spmd", "mark_sharding")
_FSDPS_CALLS = "_XLAC._get_xla_sharding_spec _XLAC._xla_optimization_barrier_"
XLA_FSDP = XLA.patch(_PLAIN, "torch_xla", _FSDPS_CALLS)
XLA_SPAWN = XLA.patch(_PLAIN, "torch_xla._internal.pjrt", "spawn")
TRAINER = LIGHTNING.patch(_PLAIN, "lightning.pytorch pytorch_lightning", "Trainer.__init__")
FABRIC = LIGHTNING.patch(_PLAIN, "lightning.fabric lightning_fabric", "Fabric.__init__")
