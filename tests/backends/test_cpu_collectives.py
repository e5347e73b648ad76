"""Every expected value here is computed with NumPy, or by one process with no XLA."""

import numpy as np
import pytest

from tests.cells import IMPORTS, PROBLEM

N = 4
V = [np.arange(8.0).reshape(4, 2) * (rank + 1) - rank for rank in range(N)]
SUM = sum(V)
PAIRS = "groups=[[0, 2], [3, 1]]"
GROUP = {0: [0, 2], 2: [0, 2], 1: [3, 1], 3: [3, 1]}
SETUP = """
import torch_xla.core.functions as xf, torch.distributed._functional_collectives as funcol
import torch_xla.distributed.xla_backend
dist.init_process_group('xla', init_method='xla://')
def own(): return (torch.arange(8.0).view(4, 2) * (rank + 1) - rank).to(device)
def zeros(*shape): return torch.zeros(*shape, device=device)
def after(call, tensor):
    call(tensor)
    return tensor
def gradient(function):
    x = own().requires_grad_()
    result = function(x)
    (result * torch.arange(len(result), device=device)[:, None]).sum().backward()
    return x.grad
def twice(function):
    compiled = torch.compile(function, backend='openxla')
    return [compiled(own()), compiled(own() * 2)]
def whole(function):
    return torch.compile(function, backend='openxla', fullgraph=True)(own())
def reduced_by_dist(x):
    y = x + 1
    dist.all_reduce(y)
    return y * 2
"""
ROWS = np.arange(4.0)[:, None] * np.ones(2)
CASES = {
    "whole(lambda x: xm.all_reduce('sum', x) + 1)": lambda r: SUM + 1,
    "whole(lambda x: xm.all_gather(x) + 1)": lambda r: np.vstack(V) + 1,
    "after(lambda out: xm.reduce_scatter('sum', own(), 1.0, 0, 4, output=out), zeros(9))": (
        lambda r: SUM[r : r + 1]
    ),
    "xm.recv(zeros(4, 2), rank // 2) if rank % 2 else xm.send(own(), rank // 2)": (
        lambda r: V[r - r % 2]
    ),
    "xm.all_reduce('sum', own())": lambda r: SUM,
    "xm.all_reduce('mul', own())": lambda r: np.prod(V, 0),
    "xm.all_reduce('min', own())": lambda r: np.min(V, 0),
    "xm.all_reduce('max', own().int())": lambda r: np.max(V, 0),
    "xm.all_reduce('and', own() > 0)": lambda r: np.all(np.array(V) > 0, 0),
    "xm.all_reduce('or', own() < 0)": lambda r: np.any(np.array(V) < 0, 0),
    "xm.all_reduce('sum', own().bfloat16()).float()": lambda r: SUM,
    "xm.all_reduce('sum', own().sum())": lambda r: SUM.sum(),
    "xm.all_reduce('sum', own().repeat(500, 1))": lambda r: np.tile(SUM, (500, 1)),
    f"xm.all_reduce('sum', own(), scale=0.5, {PAIRS})": lambda r: sum(V[n] for n in GROUP[r]) / 2,
    "after(lambda both: xm.all_reduce('sum', both), [own(), own().long()])": lambda r: [SUM, SUM],
    "xm.all_gather(own())": lambda r: np.concatenate(V),
    "xm.all_gather(own().repeat(500, 1), pin_layout=False)": lambda r: np.concatenate(
        [np.tile(row, (500, 1)) for row in V]
    ),
    f"xm.all_gather(own(), dim=-1, {PAIRS}, pin_layout=False)": lambda r: np.hstack(
        [V[n] for n in GROUP[r]]
    ),
    "after(lambda out: xm.all_gather(own(), output=out), zeros(16, 2))": lambda r: np.vstack(V),
    "xm.all_gather([own(), -own()], pin_layout=False)": lambda r: [np.vstack(V), -np.vstack(V)],
    "after(lambda out: xm.all_gather([own()], output=out, pin_layout=False), [zeros(16, 2)])": (
        lambda r: [np.vstack(V)]
    ),
    "xm.all_gather_bucketized([own(), own()], bucket_cap_mb=0)": lambda r: [np.vstack(V)] * 2,
    "xm.reduce_scatter('sum', own(), 0.5, 0, 4)": lambda r: SUM[r : r + 1] / 2,
    f"xm.reduce_scatter('max', own(), 1, 1, 2, {PAIRS})": lambda r: np.max(
        [V[n] for n in GROUP[r]], 0
    )[:, [GROUP[r].index(r)]],
    "after(lambda out: xm.reduce_scatter('sum', own(), 1, 0, 4, output=out), zeros(1, 2))": (
        lambda r: SUM[r : r + 1]
    ),
    "after(lambda o: xm.reduce_scatter('sum', [own()], 1, 0, 4, output=o), [zeros(1, 2)])": (
        lambda r: [SUM[r : r + 1]]
    ),
    "xm.reduce_scatter_bucketized('sum', [own(), own()], 1, 0, 4)": lambda r: [SUM[r : r + 1]] * 2,
    "xm.all_to_all(own(), 0, 1, 4)": lambda r: np.hstack([row[r : r + 1] for row in V]),
    "xm.collective_permute(own(), [[0, 1], [1, 2]])": lambda r: V[r - 1] * (r in (1, 2)),
    "after(lambda x: xm.collective_broadcast([x], 2), own())": lambda r: V[2],
    "after(lambda x: xm.all_reduce_bucketized_gradients([x], 0.25, None, True, 1), own())": (
        lambda r: SUM / 4
    ),
    "xm.mesh_reduce('tag', rank * 2, list)": lambda r: [0, 2, 4, 6],
    "[len(item) for item in xm.rendezvous('tag', b'x' * 900 * rank)]": lambda r: [
        0,
        900,
        1800,
        2700,
    ],
    "xm.do_on_ordinals(lambda x: x.sum(), (own(),), (1,)) or 0": lambda r: V[1].sum() * (r == 1),
    "[xr.world_size(), xr.global_ordinal(), xr.local_ordinal(), xm.is_master_ordinal()]": (
        lambda r: [N, r, r, r == 0]
    ),
    "gradient(lambda x: xf.all_reduce('sum', x, 0.5))": lambda r: ROWS / 2,
    "gradient(lambda x: xf.all_reduce('max', x))": lambda r: ROWS * (V[r] == np.max(V, 0)),
    "gradient(xf.all_gather)": lambda r: ROWS + 4 * r,
    "xf.SyncBatchNorm(2).to(device)(own())": lambda r: (
        (V[r] - np.vstack(V).mean(0)) / np.sqrt(np.vstack(V).var(0) + 1e-5)
    ),
    "xf.distributed_mm(own()[:2, :1], own())": lambda r: np.hstack([v[:2, :1] for v in V]) @ V[r],
    "twice(lambda x: xm.all_reduce('sum', x + 1) * 2)": lambda r: [2 * SUM + 8, 4 * SUM + 8],
    "twice(lambda x: xm.all_gather(x + 1))": lambda r: [np.vstack(V) + 1, 2 * np.vstack(V) + 1],
    "twice(reduced_by_dist)": lambda r: [2 * SUM + 8, 4 * SUM + 8],
    "after(dist.all_reduce, own())": lambda r: SUM,
    "after(lambda x: dist.broadcast(x, 3), own())": lambda r: V[3],
    "after(lambda x: dist.reduce(x, 1), own())": lambda r: SUM if r == 1 else V[r],
    "after(lambda o: dist.all_gather(o, own()), [zeros(4, 2) for _ in range(4)])": lambda r: V,
    "after(lambda o: dist.all_gather_into_tensor(o, own()), zeros(16, 2))": lambda r: np.vstack(V),
    "after(lambda o: dist.reduce_scatter_tensor(o, own()), zeros(1, 2))": lambda r: SUM[r : r + 1],
    "after(lambda o: dist.all_to_all_single(o, own()), zeros(4, 2))": lambda r: [v[r] for v in V],
    "after(lambda x: dist.all_reduce(x, group=halves[rank // 2]), own())": lambda r: (
        V[r // 2 * 2] + V[r // 2 * 2 + 1]
    ),
    "funcol.all_reduce(own(), 'avg', dist.group.WORLD) + 0": lambda r: SUM / 4,
    "funcol.all_gather_tensor(own(), 0, dist.group.WORLD) + 0": lambda r: np.vstack(V),
    "funcol.broadcast(own(), 2, dist.group.WORLD) + 0": lambda r: V[2],
    "funcol.all_to_all_single(own(), None, None, dist.group.WORLD) + 0": lambda r: [
        v[r] for v in V
    ],
    "funcol.reduce_scatter_tensor(own(), 'sum', 0, dist.group.WORLD) + 0": lambda r: SUM[r : r + 1],
}


def test_every_collective_in_every_form(kernel):
    kernel.run(IMPORTS)
    calls = "\n".join(f"got.append(plain({call}))" for call in CASES)
    kernel.run(
        f"%%xla_spawn -n {N} --gather got{SETUP}"
        "halves = [dist.new_group([0, 1]), dist.new_group([2, 3])]\ngot = []\n"
        "def plain(x):\n    if isinstance(x, list | tuple): return [plain(item) for item in x]\n"
        f"    return x.cpu().tolist() if torch.is_tensor(x) else x\n{calls}"
    )
    for rank, values in enumerate(kernel.value("got")):
        for (call, expected), value in zip(CASES.items(), values, strict=True):
            assert np.shape(value) == np.shape(expected(rank)), call
            np.testing.assert_allclose(value, expected(rank), 1e-5, 1e-5, err_msg=call)


def test_the_master_prints_saves_and_broadcasts(kernel):
    kernel.run(IMPORTS)
    cell = kernel.run(
        "%%xla_spawn -n 3 --gather bias\nlayer = nn.Linear(1, 1)\n"
        "nn.init.constant_(layer.bias, rank + 5)\nxm.broadcast_master_param(layer.to(device))\n"
        "bias = layer.bias.item()\nxm.master_print('once')\nxm.save(layer.state_dict(), f'{rank}.pt')"
    )
    assert kernel.value("bias") == [5, 5, 5]
    assert "[0] once" in cell.text
    assert [path.name for path in kernel.folder.glob("*.pt")] == ["0.pt"]


WRAPPERS = {
    "ddp": """
import torch_xla.distributed.xla_backend
dist.init_process_group('xla', init_method='xla://')
net = nn.parallel.DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(net.parameters(), 0.5)
""",
    "ddp over gloo": """
import torch_xla.distributed.xla_backend
dist.init_process_group('gloo', init_method='xla://')
device = 'cpu'
net = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(net.parameters(), 0.5)
""",
    "fsdp": """
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
net = XlaFullyShardedDataParallel(model.to(device))
optimizer = torch.optim.SGD(net.parameters(), 0.5)
""",
    "zero": """
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
net = model.to(device)
optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.5, grad_clipping=False)
""",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_data_parallel_wrappers_train_as_one_process_does(kernel, wrapper):
    kernel.run(IMPORTS + PROBLEM)
    kernel.run(
        f"%%xla_spawn -n 2 --gather logits{WRAPPERS[wrapper]}"
        "for step in range(3):\n    optimizer.zero_grad()\n"
        "    F.cross_entropy(net(X[rank::2].to(device)), Y[rank::2].to(device)).backward()\n"
        "    optimizer.step()\n    torch_xla.sync()\n"
        "with torch.no_grad(): logits = net(X.to(device))"
    )
    assert kernel.value("max(float((item - expected(X)).abs().max()) for item in logits)") < 1e-4


@pytest.mark.parametrize(
    ("odd_one", "named"),
    [
        ("xm.rendezvous('x')", "rendezvous"),
        ("xm.all_reduce('sum', torch.ones(5, device=device))", "float32[5]"),
        ("xm.all_reduce('max', torch.ones(2, device=device))", "max"),
    ],
)
def test_ranks_that_disagree_get_an_error_naming_both_lines(kernel, odd_one, named):
    kernel.run(IMPORTS)
    error = kernel.fail(
        f"%%xla_spawn -n 3\nif rank == 2:\n    {odd_one}\nelse:\n"
        "    xm.all_reduce('sum', torch.ones(2, device=device))"
    ).error
    assert "ranks 0-1: all_reduce(float32[2], sum) at line 5" in error
    (line,) = [line for line in error.splitlines() if line.startswith("  rank 2: ")]
    assert named in line
    assert "at line 3" in line


REFUSED = {
    "xm.all_reduce('sum', [])": "empty list",
    "xm.reduce_scatter('sum', x, 1.0, -1, 2)": "no negative dimension",
    "xm.reduce_scatter('sum', x[:1], 1.0, 0, 2)": "Dimension 0 of [1] does not split into 2",
    "xm.reduce_scatter('sum', x, 1.0, 0, 1)": "The count of shards is 1, but 2 ranks",
    "xm.recv(x[:1], 1) if rank else xm.send(x, 1)": "but recv expects float32[1]",
    "xm.all_reduce('sum', x, groups=[[0]])": "exactly one of groups",
    "xm.collective_permute(x, [[2, 3]])": "among the 2 ranks",
    "xm.collective_permute(x, [[0, 1], [1, 1]])": "a source or a target twice",
    "xm.all_reduce('mean', x)": "reduce type",
    "xm.all_reduce('sum', [x.cpu()])": "not an XLA tensor",
    "xm.rendezvous('tag', replicas=[0])": "takes all ranks",
    "xm.rendezvous('tag', 'text')": "bytes, not str",
    "torch.ops._c10d_functional.all_to_all_single(x, [2, 0], [2, 0], '')": "equal splits only",
    # torch.compile(dynamic=True) makes this call, after it has probed the C++ compiler for 10 s.
    "bridge.extract_internal(torch.fx.symbolic_trace(reduced))": "dynamic=False",
    "xr.use_spmd()": "--spmd",
}


def test_what_is_not_supported_raises(kernel):
    kernel.run(f"{IMPORTS}calls = {list(REFUSED)}")
    kernel.run("""%%xla_spawn -n 2 --gather errors
import torch_xla._dynamo.dynamo_bridge as bridge
def reduced(x):
    return torch.ops._c10d_functional.all_reduce.default(x, 'sum', '')
x = torch.ones(2, device=device)
errors = {}
for call in calls:
    try:
        eval(call, globals() | dict(xm=xm, xr=xr))
    except Exception as error:
        errors[call] = str(error)""")
    errors = kernel.value("errors[1]")
    for call, message in REFUSED.items():
        assert message in errors[call]


def test_spmd_shards_over_the_devices_of_one_process(kernel):
    kernel.run(IMPORTS + "import torch_xla.distributed.spmd as xs")
    cell = kernel.run(
        "%%xla_spawn --spmd -n 4 --out x,seen\nxr.use_spmd()\n"
        "mesh = xs.Mesh(np.arange(xr.global_runtime_device_count()), (4,), ('data',))\n"
        "x = torch.arange(8.0).to(device)\nshards = len(xs.mark_sharding(x, mesh, ('data',)).local_shards)\n"
        "x = x * 2\nseen = world_size, xr.is_spmd(), shards"
    )
    assert "SPMD over 4 devices" in cell.text
    assert kernel.value("seen, x.tolist()") == ((1, True, 4), list(range(0, 16, 2)))


def test_a_model_under_fsdp_v2_gives_and_takes_the_plain_models_state(kernel):
    kernel.run(IMPORTS + "import torch_xla.distributed.spmd as xs\nplain = nn.Linear(2, 2)")
    kernel.run("""%%xla_spawn --spmd -n 2 --out state
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
model = SpmdFullyShardedDataParallel(nn.Linear(2, 2), mesh=xs.Mesh([0, 1], (2,), ('fsdp',)))
model.load_state_dict(plain.state_dict())
state = model.state_dict()""")
    kernel.run("torch.testing.assert_close(state, plain.state_dict())")
