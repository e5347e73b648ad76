"""The patches of Python, IPython, NumPy, torch and the backends. The others are in integrations/.

It imports none of the libraries, so %xla_doctor can list them in the kernel.
"""

from xla_magic.patches.patch import Library

_python = Library("Python", "3.10", "3.13").patch
ENVIRONMENT_READS = _python(
    "see which variables imports read", "os", "_Environ.__getitem__", required=True
)
PINNED_MODULES = _python(
    "hold your modules as they were at the launch",
    "importlib.machinery",
    "SourceFileLoader.get_code",
)
WRITTEN_TEXT = _python("see what ranks write to one file", "builtins", "open", monitor=True)
WRITTEN_PICKLES = _python("see what ranks pickle to one file", "pickle", "dump", monitor=True)
WRITTEN_PATHS = _python("see what ranks write to one Path", "pathlib", "Path.open", monitor=True)
INPUT = _python("answer input() in the notebook", "builtins", "input")
GETPASS = _python("answer getpass() in the notebook", "getpass", "getpass")
BREAKPOINT = _python("open breakpoint() in the notebook", "sys", "breakpointhook")
SET_TRACE = _python("open pdb in the notebook", "pdb", "set_trace")
BUILTIN_DISPLAY = _python("offer display()", "builtins", adds="display")
CLASS_SOURCE = _python("find the source of notebook classes", "inspect", "getfile")
SPAWNED_WORKERS = _python(
    "send notebook classes to spawned workers",
    "multiprocessing.reduction",
    adds="ForkingPickler.reducer_override",
)
THREAD_RANK = _python(
    "tell which of two ranks a thread serves", "threading", "Thread.start", required=True
)
THREAD_OUTPUT = _python(
    "keep the output of two ranks in one process apart", "sys", "stdout.write stderr.write"
)
THREAD_RANDOM = _python(
    "give two ranks in one process their own generators", "random", "Random *", required=True
)

IMPORT_WATCHER = _python(
    "patch a library when it is imported", "sys", effect="a finder on sys.meta_path"
)
IMPORT_LOG = _python(
    "note your modules as they are imported", "sys", effect="a second finder on sys.meta_path"
)
NEW_FILES = _python(
    "let ranks import files that are new", "sys", effect="a third finder on sys.meta_path"
)
QUICK_IMPORTS = _python(
    "import torch sooner in the notebook", "gc", effect="no collection during that import"
)
SIGNAL_HANDLERS = _python(
    "interrupt a rank, stop it in order, and get its stack",
    "signal",
    effect="a rank's handlers for SIGINT, SIGTERM, SIGUSR2 and fatal signals",
)
FORK_HOOKS = _python(
    "keep a fork from using its parent's links and locks", "os", effect="os.register_at_fork hooks"
)
EXIT_HOOKS = _python(
    "run a rank's exit hooks, and not the fork server's",
    "atexit",
    effect="a rank's atexit and weakref.finalize entries",
)
MAIN_MODULE = _python("make the cell the main module", "sys", effect="sys.modules['__main__']")
FROZEN_OBJECTS = _python(
    "share the fork server's memory", "gc", effect="gc.freeze() of what was imported"
)

_torch = Library("torch", "2.8", "2.13").patch
KEEP_PARAMETERS = _torch(
    "keep a model's parameters the same objects on the device",
    "torch",
    "nn.Module._apply optim.Optimizer.__init__ optim.Optimizer.__setstate__",
    required=True,
)
READY_PROCESS_GROUP = _torch(
    "set up the process group", "torch.distributed", "init_process_group", required=True
)
POINT_TO_POINT = _torch(
    "tell sends from collectives when it looks for hangs",
    "torch.distributed",
    "ProcessGroup.send ProcessGroup.recv ProcessGroup.recv_anysource destroy_process_group",
)
PARTIAL_COLLECTIVES = _torch(
    "refuse a collective under --ranks",
    "torch.distributed",
    "ProcessGroup.allreduce ProcessGroup.allgather ProcessGroup.broadcast ProcessGroup.barrier "
    "ProcessGroup.reduce ProcessGroup.gather ProcessGroup.scatter",
)
NO_GPU = _torch("say that a machine has no GPU", "torch.cuda", "_lazy_init")
OPTIMIZER_STEPS = _torch(
    "count the steps", "torch.optim.optimizer", effect="a hook after every optimizer's step"
)
SCHEDULER_ALARM = _torch(
    "silence a false alarm about a scheduler that was sent",
    "torch.optim.lr_scheduler",
    effect="a warnings filter",
)
HOOK_NUMBERS = _torch(
    "keep new hooks apart from those that were sent",
    "torch.utils.hooks",
    effect="torch.utils.hooks.RemovableHandle.next_id",
)
RECORDED_PASSES = _torch(
    "record the order of a pass for gather()",
    "torch.utils.data.dataloader",
    "_BaseDataLoaderIter.__init__ _BaseDataLoaderIter._reset",
)
SAVED_MODELS = _torch("see that a model was saved", "torch", "nn.Module.state_dict", monitor=True)
SAVED_FILES = _torch("see that weights were saved to a file", "torch", "save", monitor=True)
TENSOR_READS = _torch(
    "see where a cell reads a value from the device",
    "torch",
    "Tensor.item Tensor.cpu Tensor.to Tensor.tolist Tensor.__bool__ Tensor.__float__ "
    "Tensor.__int__ Tensor.__index__",
    monitor=True,
)
SCALED_LOSS = _torch(
    "see that a loss was scaled", "torch.amp.grad_scaler", "GradScaler.scale", monitor=True
)
CUDA_AUTOCAST = _torch(
    "notice autocast for CUDA on another device",
    "torch.amp.autocast_mode",
    "autocast.__init__",
    monitor=True,
)
BACKWARD = _torch("tell accumulation from evaluation", "torch.autograd", "backward", monitor=True)
RECOMPUTATION = _torch(
    "run torch.utils.checkpoint on XLA", "torch.utils.checkpoint", "checkpoint _infer_device_type"
)
SAME_BATCHES = _torch(
    "notice ranks that read the same batches",
    "torch.utils.data.dataloader",
    "DataLoader.__iter__ _BaseDataLoaderIter.__next__",
    monitor=True,
)
UNTRACED_LOG = _torch("keep log() out of torch.compile", "torch._dynamo", "disable")
SHARED_MEMORY = _torch(
    "clean /dev/shm after the file_system sharing strategy",
    "torch",
    "UntypedStorage._share_filename_cpu_ UntypedStorage._new_using_filename_cpu "
    "multiprocessing.reductions.rebuild_storage_filename",
)
THREAD_TORCH_RANDOM = _torch(
    "give two ranks in one process their own generators",
    "torch torch.random",
    "manual_seed seed initial_seed get_rng_state set_rng_state",
    required=True,
)
CUDA_FUNCTIONS = _torch(
    "answer for CUDA under --data-parallel",
    "torch.cuda",
    "is_available device_count current_device get_device_name get_device_capability "
    "get_device_properties is_bf16_supported memory_allocated max_memory_allocated "
    "memory_reserved max_memory_reserved reset_peak_memory_stats set_device empty_cache "
    "ipc_collect synchronize manual_seed manual_seed_all mem_get_info stream current_stream "
    "default_stream Stream.__new__ Event.__new__ device.__init__ device.__enter__ device.__exit__",
    required=True,
)
GPU_CODE = _torch(
    "run code for a GPU under --data-parallel",
    "torch",
    "manual_seed load compile set_default_device autocast.__init__ Tensor._reduce_ex_internal "
    "Tensor.record_stream Generator",
    adds="amp.GradScaler._enabled",
    required=True,
)
LOOP_STEPS = _torch(
    "split batches and end steps under --data-parallel",
    "torch",
    "nn.Module._call_impl utils.data.DataLoader.__iter__ "
    "utils.data.dataloader._BaseDataLoaderIter.__next__",
    effect="a TorchFunctionMode and a hook before every optimizer's step",
    required=True,
)

_xla = Library("torch_xla", "2.8", "2.9").patch
XLA_STEPS = _xla("see the end of a step", "torch_xla", "_XLAC._xla_step_marker", required=True)
XLA_SCALARS = _xla(
    "read a logged value before it changes",
    "torch_xla",
    "_XLAC._xla_step_marker _XLAC._xla_sync_multi _XLAC._xla_sync_live_tensors",
    required=True,
)
XLA_SPMD = _xla("check use_spmd()", "torch_xla.runtime", "use_spmd", required=True)
XLA_HOST_INDEX = _xla("number the hosts", "torch_xla.runtime", "host_index", required=True)
XLA_WORKER_ID = _xla("number the hosts", "torch_xla._internal.tpu", "worker_id", required=True)
XLA_SPAWN = _xla("take over xmp.spawn", "torch_xla._internal.pjrt", "spawn")
XLA_STORE = _xla(
    "serve init_method='xla://'",
    "torch_xla._internal.rendezvous",
    "pjrt_rendezvous_handler",
    effect="torch.distributed's handler for xla://",
)
XLA_RENDEZVOUS = _xla("watch a rendezvous", "torch_xla.core.xla_model", "xla_rendezvous")
XLA_INTO_VIEWS = _xla(
    "keep what a collective writes into a view",
    "torch_xla",
    "_XLAC._xla_all_reduce_inplace _XLAC._xla_all_gather_out _XLAC._xla_all_gather_coalesced_out "
    "_XLAC._xla_reduce_scatter_out _XLAC._xla_reduce_scatter_coalesced_out",
)
XLA_PREFETCH = _xla(
    "follow the batches of MpDeviceLoader",
    "torch_xla.distributed.parallel_loader",
    "ParallelLoader.__init__ ParallelLoader.next_item PerDeviceLoader.next",
    monitor=True,
)
XLA_LOADER_ERRORS = _xla(
    "raise a data set's error under MpDeviceLoader",
    "torch_xla.distributed.parallel_loader",
    "ParallelLoader._loader_worker",
    required=True,
)
XLA_LOADER_REUSE = _xla(
    "notice a ParallelLoader that is used twice",
    "torch_xla.distributed.parallel_loader",
    "PerDeviceLoader.__iter__ PerDeviceLoader.next",
    monitor=True,
)
XLA_IN_FORKS = _xla(
    "refuse XLA tensors in a DataLoader's workers",
    "torch_xla",
    effect="the aten kernels for XLA, in a rank's forks",
)
XLA_GRAPH_LOG = _xla(
    "name the graphs that are compiled",
    "torch_xla",
    effect="PT_XLA_DEBUG_LEVEL and PT_XLA_DEBUG_FILE, unless you set them",
    monitor=True,
)
XLA_SAVE = _xla(
    "notice an xm.save that writes nothing", "torch_xla.core.xla_model", "save", monitor=True
)
XLA_REDUCTION = _xla(
    "see that gradients are averaged", "torch_xla.core.xla_model", "reduce_gradients", monitor=True
)
XLA_WAITS = _xla(
    "time the waits for the device", "torch_xla", "_XLAC._xla_wait_device_ops", monitor=True
)
XLA_PARTIAL_SYNC = _xla(
    "see which tensors a cell computes", "torch_xla", "_XLAC._xla_sync_multi", monitor=True
)
XLA_FSDP_KEYS = _xla(
    "keep FSDPv2's wrappers out of a model's keys",
    "torch_xla.experimental.spmd_fully_sharded_data_parallel",
    "SpmdFullyShardedDataParallel.__init__",
    effect="state_dict hooks on each wrapper",
)
XLA_KERNEL_DEVICES = _xla(
    "count the TPU's devices for a mesh in the notebook",
    "torch_xla.runtime",
    "global_runtime_device_count global_device_count addressable_runtime_device_count "
    "addressable_device_count local_device_count",
)
XLA_CPU_WORLD = _xla(
    "make CPU ranks one world",
    "torch_xla.runtime",
    "_WORLD_SIZE _ORDINAL global_device_count global_runtime_device_count process_count "
    "process_index",
    required=True,
)
XLA_CPU_COLLECTIVES = _xla(
    "run collectives on CPU",
    "torch_xla",
    "_XLAC._xla_all_reduce _XLAC._xla_all_reduce_inplace _XLAC._xla_all_gather "
    "_XLAC._xla_all_gather_out _XLAC._xla_all_gather_coalesced "
    "_XLAC._xla_all_gather_coalesced_out _XLAC._xla_reduce_scatter _XLAC._xla_reduce_scatter_out "
    "_XLAC._xla_reduce_scatter_coalesced _XLAC._xla_reduce_scatter_coalesced_out "
    "_XLAC._xla_all_to_all _XLAC._xla_collective_permute _XLAC._xla_send _XLAC._xla_recv",
    required=True,
)
XLA_CPU_FUNCTIONAL = _xla(
    "run functional collectives on CPU",
    "torch_xla",
    effect="the _c10d_functional kernels for XLA",
    required=True,
)
XLA_CPU_RENDEZVOUS = _xla(
    "run a rendezvous on CPU", "torch_xla.core.xla_model", "xla_rendezvous", required=True
)
XLA_CPU_COMPILE = _xla(
    "run collectives under torch.compile on CPU",
    "torch_xla._dynamo.dynamo_bridge",
    "partition_fx_graph_for_cpu_fallback extract_internal get_fallback_ops",
    required=True,
)
XLA_KERNEL_ON_CPU = _xla(
    "keep the kernel off the TPU",
    "torch_xla",
    "runtime.set_device_type _XLAC._xla_get_devices _XLAC._xla_metric_data",
)
XLA_KERNEL_RANK = _xla(
    "warn that the kernel is no rank", "torch_xla.runtime", "world_size global_ordinal"
)

_tpu = Library("torch_tpu", "0.2", "0.2").patch
TPU_RUNTIME = _tpu(
    "start, seed and watch the device",
    "torch_tpu",
    "_internal.sync.is_materialized _internal.sync.synchronize "
    "_internal.device._device_module.TpuDeviceModule._shutdown_runtime "
    "_internal.device._device_ops_backend._get_local_device_attributes "
    "_internal.device._device_ops_backend.manual_seed "
    "_internal.device._device_ops_backend._get_cache_stats "
    "_internal.device._device_ops_backend._get_cache_misses "
    "_internal.device._device_ops_backend._shutdown_runtime",
    required=True,
)
TPU_NATIVE_DEVICE = _tpu("keep a backward pass on CPU off the TPU", "torch_tpu", "_loader")
TPU_ALARM = _tpu("silence a warning of our own making", "torch_tpu", effect="a warnings filter")
TPU_KERNEL_DEVICE = _tpu(
    "keep the kernel off the TPU", "torch", "utils.rename_privateuse1_backend", adds="tpu"
)

_ipython = Library("ipython", "7.34", "9.19").patch
NOTEBOOK_WRITES = _ipython(
    "tell kept ranks of a reset to the value that they were last sent",
    "IPython.core.interactiveshell",
    "InteractiveShell.run_ast_nodes InteractiveShell.run_code",
)
IPYTHON_OLD_DISPLAY = _ipython(
    "offer display() where IPython 7 has it", "IPython.core.display", adds="display"
)
IPYTHON_DISPLAY = _ipython(
    "send display() to the notebook",
    "IPython.core.display_functions IPython.display",
    "display",
)

_numpy = Library("numpy", "2.2", "2.5").patch
WRITTEN_ARRAYS = _numpy(
    "see what ranks save to one file", "numpy", "savez savez_compressed", monitor=True
)
THREAD_NUMPY_RANDOM = _numpy(
    "give two ranks in one process their own generators",
    "numpy.random",
    "RandomState mtrand._rand *",
    required=True,
)
