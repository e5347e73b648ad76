"""The patches of --verify. They are applied in its own ranks, and never in a fork server."""

from xla_magic.patches.patch import Library

_torch = Library("torch", "2.8", "2.13").patch
_xla = Library("torch_xla", "2.8", "2.9").patch
_lightning = Library("lightning", "2.6", "2.6").patch
_RANKS = "record steps for --verify"
_PLAIN = "run the plain process of --verify"
_FUNCTIONAL = "torch.nn.functional"

STEPS = _torch(_RANKS, "torch", effect="optimizer hooks and a TorchFunctionMode")
BATCHES = _torch(_RANKS, "torch.utils.data", "DataLoader.__iter__")
CLIPPING = _torch(_RANKS, "torch.nn.utils", "clip_grad_norm_")
PRECISION = _torch(_RANKS, "torch", "set_float32_matmul_precision")
DROPOUT = _torch(_RANKS, _FUNCTIONAL, "dropout dropout1d dropout2d dropout3d")
ATTENTION = _torch(_RANKS, _FUNCTIONAL, "scaled_dot_product_attention")
BATCH_NORM = _torch(_RANKS, _FUNCTIONAL, "batch_norm")
SYNC_BATCH_NORM = _torch(_RANKS, "torch.nn", "SyncBatchNorm.forward")
LENGTH = _torch(_PLAIN, "torch.utils.data", "DataLoader.__len__")
GROUP = _torch(_PLAIN, "torch.distributed", "init_process_group")
GATHER = _torch(_PLAIN, "torch.distributed", "all_gather")
_XM = "torch_xla.core.xla_model"
XLA_REDUCE = _xla(_PLAIN, _XM, "all_reduce")
XLA_MOVES = _xla(
    _PLAIN, _XM, "all_gather collective_broadcast send_cpu_data_to_device optimization_barrier_"
)
XLA_SHARDING = _xla(_PLAIN, "torch_xla.distributed.spmd", "mark_sharding")
XLA_FSDP = _xla(
    _PLAIN, "torch_xla", "_XLAC._get_xla_sharding_spec _XLAC._xla_optimization_barrier_"
)
XLA_SPAWN = _xla(_PLAIN, "torch_xla._internal.pjrt", "spawn")
TRAINER = _lightning(_PLAIN, "lightning.pytorch pytorch_lightning", "Trainer.__init__")
FABRIC = _lightning(_PLAIN, "lightning.fabric lightning_fabric", "Fabric.__init__")
