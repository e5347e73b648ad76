"""The patches of Python, IPython, NumPy, torch and the backends whose code is elsewhere.

It imports none of the libraries, so %xla_doctor can list them in the kernel. One with no module
is only listed: the patcher has no part in it.
"""

from xla_magic.patches.patch import Library

PYTHON = Library("Python", "3.10", "3.13")
ENVIRONMENT_READS = PYTHON.required(
    "see which variables imports read", "os", "_Environ.__getitem__"
)
PINNED_MODULES = PYTHON.patch(
    "hold your modules as they were at the launch",
    "importlib.machinery",
    "SourceFileLoader.get_code",
)
INPUT = PYTHON.patch("answer input() in the notebook", "builtins", "input")
GETPASS = PYTHON.patch("answer getpass() in the notebook", "getpass", "getpass")
BREAKPOINT = PYTHON.patch("open breakpoint() in the notebook", "sys", "breakpointhook")
SET_TRACE = PYTHON.patch("open pdb in the notebook", "pdb", "set_trace")
BUILTIN_DISPLAY = PYTHON.patch("offer display()", "builtins", adds="display")
CLASS_SOURCE = PYTHON.patch("find the source of notebook classes", "inspect", "getfile")
SPAWNED_WORKERS = PYTHON.patch(
    "send notebook classes to spawned workers",
    "multiprocessing.reduction",
    adds="ForkingPickler.reducer_override",
)
THREAD_RANK = PYTHON.required(
    "tell which of two ranks a thread serves", "threading", "Thread.start"
)
THREAD_OUTPUT = PYTHON.patch(
    "keep the output of two ranks in one process apart", "sys", "stdout.write stderr.write"
)
THREAD_RANDOM = PYTHON.required(
    "give two ranks in one process their own generators", "random", "Random *"
)
PYTHON.patch("patch a library when it is imported", effect="a finder on sys.meta_path")
PYTHON.patch("note your modules as they are imported", effect="a second finder on sys.meta_path")
PYTHON.patch("let ranks import files that are new", effect="a third finder on sys.meta_path")
PYTHON.patch("import torch sooner in the notebook", effect="no collection during that import")
PYTHON.patch(
    "interrupt a rank, stop it in order, and get its stack",
    effect="a rank's handlers for SIGINT, SIGTERM, SIGUSR2 and fatal signals",
)
PYTHON.patch(
    "keep a fork from using its parent's links and locks", effect="os.register_at_fork hooks"
)
PYTHON.patch(
    "run a rank's exit hooks, and not the fork server's",
    effect="a rank's atexit and weakref.finalize entries",
)
PYTHON.patch("make the cell the main module", effect="sys.modules['__main__']")
PYTHON.patch("share the fork server's memory", effect="gc.freeze() of what was imported")

TORCH = Library("torch", "2.8", "2.13")
READY_PROCESS_GROUP = TORCH.required(
    "set up the process group", "torch.distributed", "init_process_group"
)
POINT_TO_POINT = TORCH.patch(
    "tell sends from collectives when it looks for hangs",
    "torch.distributed",
    "ProcessGroup.send ProcessGroup.recv ProcessGroup.recv_anysource destroy_process_group",
)
PARTIAL_COLLECTIVES = TORCH.patch(
    "refuse a collective under --ranks",
    "torch.distributed",
    "ProcessGroup.allreduce ProcessGroup.allgather ProcessGroup.broadcast ProcessGroup.barrier "
    "ProcessGroup.reduce ProcessGroup.gather ProcessGroup.scatter",
)
NO_GPU = TORCH.patch("say that a machine has no GPU", "torch.cuda", "_lazy_init")
OPTIMIZER_STEPS = TORCH.patch(
    "count the steps", "torch.optim.optimizer", effect="a hook after every optimizer's step"
)
SCHEDULER_ALARM = TORCH.patch(
    "silence a false alarm about a scheduler that was sent",
    "torch.optim.lr_scheduler",
    effect="a warnings filter",
)
TORCH.patch(
    "keep new hooks apart from those that were sent",
    effect="torch.utils.hooks.RemovableHandle.next_id",
)
RECORDED_PASSES = TORCH.patch(
    "record the order of a pass for gather()",
    "torch.utils.data.dataloader",
    "_BaseDataLoaderIter.__init__ _BaseDataLoaderIter._reset",
)
TENSOR_READS = TORCH.monitor(
    "see where a cell reads a value from the device",
    "torch",
    "Tensor.item Tensor.cpu Tensor.to Tensor.tolist Tensor.__bool__ Tensor.__float__ "
    "Tensor.__int__ Tensor.__index__",
)
BACKWARD = TORCH.monitor("tell accumulation from evaluation", "torch.autograd", "backward")
RECOMPUTATION = TORCH.patch(
    "run torch.utils.checkpoint on XLA", "torch.utils.checkpoint", "checkpoint _infer_device_type"
)
UNTRACED_LOG = TORCH.patch("keep log() out of torch.compile", "torch._dynamo", "disable")
SHARED_MEMORY = TORCH.patch(
    "clean /dev/shm after the file_system sharing strategy",
    "torch",
    "UntypedStorage._share_filename_cpu_ UntypedStorage._new_using_filename_cpu "
    "multiprocessing.reductions.rebuild_storage_filename",
)
THREAD_TORCH_RANDOM = TORCH.required(
    "give two ranks in one process their own generators",
    "torch torch.random",
    "manual_seed seed initial_seed get_rng_state set_rng_state",
)
CUDA_FUNCTIONS = TORCH.required(
    "answer for CUDA under --data-parallel",
    "torch.cuda",
    "is_available device_count current_device get_device_name get_device_capability "
    "get_device_properties is_bf16_supported memory_allocated max_memory_allocated "
    "memory_reserved max_memory_reserved reset_peak_memory_stats set_device empty_cache "
    "manual_seed manual_seed_all random.manual_seed random.manual_seed_all "
    "ipc_collect synchronize mem_get_info stream current_stream "
    "default_stream Stream.__new__ Event.__new__ device.__init__ device.__enter__ device.__exit__",
)
GPU_CODE = TORCH.required(
    "run code for a GPU under --data-parallel",
    "torch",
    "manual_seed random.manual_seed load compile set_default_device autocast.__init__ "
    "Tensor._reduce_ex_internal Tensor.record_stream Generator",
    adds="amp.GradScaler._enabled",
)
LOOP_STEPS = TORCH.required(
    "split batches and end steps under --data-parallel",
    "torch",
    "nn.Module._call_impl utils.data.DataLoader.__iter__ "
    "utils.data.dataloader._BaseDataLoaderIter.__next__",
    effect="a TorchFunctionMode and a hook before every optimizer's step",
)

XLA = Library("torch_xla", "2.8", "2.9")
XLA_STEPS = XLA.required("see the end of a step", "torch_xla", "_XLAC._xla_step_marker")
XLA_SCALARS = XLA.required(
    "read a logged value before it changes",
    "torch_xla",
    "_XLAC._xla_step_marker _XLAC._xla_sync_multi _XLAC._xla_sync_live_tensors",
)
XLA_SPMD = XLA.required("check use_spmd()", "torch_xla.runtime", "use_spmd")
XLA_HOST_INDEX = XLA.required("number the hosts", "torch_xla.runtime", "host_index")
XLA_WORKER_ID = XLA.required("number the hosts", "torch_xla._internal.tpu", "worker_id")
XLA_SPAWN = XLA.patch("take over xmp.spawn", "torch_xla._internal.pjrt", "spawn")
XLA_STORE = XLA.patch(
    "serve init_method='xla://'",
    "torch_xla._internal.rendezvous",
    "pjrt_rendezvous_handler",
    effect="torch.distributed's handler for xla://",
)
XLA_RENDEZVOUS = XLA.patch("watch a rendezvous", "torch_xla.core.xla_model", "xla_rendezvous")
XLA_INTO_VIEWS = XLA.patch(
    "keep what a collective writes into a view",
    "torch_xla",
    "_XLAC._xla_all_reduce_inplace _XLAC._xla_all_gather_out _XLAC._xla_all_gather_coalesced_out "
    "_XLAC._xla_reduce_scatter_out _XLAC._xla_reduce_scatter_coalesced_out",
)
XLA_LOADER_ERRORS = XLA.required(
    "raise a data set's error under MpDeviceLoader",
    "torch_xla.distributed.parallel_loader",
    "ParallelLoader._loader_worker",
)
XLA_LOADER_REUSE = XLA.monitor(
    "notice a ParallelLoader that is used twice",
    "torch_xla.distributed.parallel_loader",
    "PerDeviceLoader.__iter__ PerDeviceLoader.next",
)
XLA_IN_FORKS = XLA.patch(
    "refuse XLA tensors in a DataLoader's workers",
    "torch_xla",
    effect="the aten kernels for XLA, in a rank's forks",
)
XLA.monitor(
    "name the graphs that are compiled",
    effect="PT_XLA_DEBUG_LEVEL and PT_XLA_DEBUG_FILE, unless you set them",
)
XLA_WAITS = XLA.monitor("time the waits for the device", "torch_xla", "_XLAC._xla_wait_device_ops")
XLA_PARTIAL_SYNC = XLA.monitor(
    "see which tensors a cell computes", "torch_xla", "_XLAC._xla_sync_multi"
)
XLA_FSDP_KEYS = XLA.patch(
    "keep FSDPv2's wrappers out of a model's keys",
    "torch_xla.experimental.spmd_fully_sharded_data_parallel",
    "SpmdFullyShardedDataParallel.__init__",
    effect="state_dict hooks on each wrapper",
)
XLA_KERNEL_DEVICES = XLA.patch(
    "count the TPU's devices for a mesh in the notebook",
    "torch_xla.runtime",
    "global_runtime_device_count global_device_count addressable_runtime_device_count "
    "addressable_device_count local_device_count",
)
XLA_CPU_WORLD = XLA.required(
    "make CPU ranks one world",
    "torch_xla.runtime",
    "_WORLD_SIZE _ORDINAL global_device_count global_runtime_device_count process_count "
    "process_index",
)
XLA_CPU_COLLECTIVES = XLA.required(
    "run collectives on CPU",
    "torch_xla",
    "_XLAC._xla_all_reduce _XLAC._xla_all_reduce_inplace _XLAC._xla_all_gather "
    "_XLAC._xla_all_gather_out _XLAC._xla_all_gather_coalesced "
    "_XLAC._xla_all_gather_coalesced_out _XLAC._xla_reduce_scatter _XLAC._xla_reduce_scatter_out "
    "_XLAC._xla_reduce_scatter_coalesced _XLAC._xla_reduce_scatter_coalesced_out "
    "_XLAC._xla_all_to_all _XLAC._xla_collective_permute _XLAC._xla_send _XLAC._xla_recv",
)
XLA_CPU_FUNCTIONAL = XLA.required(
    "run functional collectives on CPU", "torch_xla", effect="the _c10d_functional kernels for XLA"
)
XLA_CPU_RENDEZVOUS = XLA.required(
    "run a rendezvous on CPU", "torch_xla.core.xla_model", "xla_rendezvous"
)
XLA_CPU_COMPILE = XLA.required(
    "run collectives under torch.compile on CPU",
    "torch_xla._dynamo.dynamo_bridge",
    "partition_fx_graph_for_cpu_fallback extract_internal get_fallback_ops",
)
XLA_KERNEL_ON_CPU = XLA.patch(
    "keep the kernel off the TPU",
    "torch_xla",
    "runtime.set_device_type _XLAC._xla_get_devices _XLAC._xla_metric_data",
)
XLA_KERNEL_RANK = XLA.patch(
    "warn that the kernel is no rank", "torch_xla.runtime", "world_size global_ordinal"
)

TPU = Library("torch_tpu", "0.2", "0.2")
TPU_RUNTIME = TPU.required(
    "start, seed and watch the device",
    "torch_tpu",
    "_internal.sync.is_materialized _internal.sync.synchronize "
    "_internal.device._device_module.TpuDeviceModule._shutdown_runtime "
    "_internal.device._device_ops_backend._get_local_device_attributes "
    "_internal.device._device_ops_backend.manual_seed "
    "_internal.device._device_ops_backend._get_cache_stats "
    "_internal.device._device_ops_backend._get_cache_misses "
    "_internal.device._device_ops_backend._shutdown_runtime",
)
TPU_NATIVE_DEVICE = TPU.patch("keep a backward pass on CPU off the TPU", "torch_tpu", "_loader")
TPU.patch("silence a warning of our own making", effect="a warnings filter")
TPU_KERNEL_DEVICE = TPU.patch(
    "keep the kernel off the TPU", "torch", "utils.rename_privateuse1_backend", adds="tpu"
)

IPYTHON = Library("ipython", "7.34", "9.19")
NOTEBOOK_WRITES = IPYTHON.patch(
    "tell kept ranks of a reset to the value that they were last sent",
    "IPython.core.interactiveshell",
    "InteractiveShell.run_ast_nodes InteractiveShell.run_code",
)
IPYTHON_OLD_DISPLAY = IPYTHON.patch(
    "offer display() where IPython 7 has it", "IPython.core.display", adds="display"
)
IPYTHON_DISPLAY = IPYTHON.patch(
    "send display() to the notebook", "IPython.core.display_functions IPython.display", "display"
)

NUMPY = Library("numpy", "2.2", "2.5")
THREAD_NUMPY_RANDOM = NUMPY.required(
    "give two ranks in one process their own generators",
    "numpy.random",
    "RandomState mtrand._rand *",
)
