from tests.cells import PROBLEM

IMPORTS = "import os, torch, torch.nn as nn, torch.nn.functional as F, torch.distributed as dist\n"


def test_ddp_trains_in_the_group_that_is_ready(kernel):
    kernel.run(IMPORTS + PROBLEM)
    cell = kernel.run("""%%xla_spawn -n 4 --backend torch --out model --gather seen
net = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(net.parameters(), 0.5)
for step in range(3):
    optimizer.zero_grad()
    F.cross_entropy(net(X[rank::4]), Y[rank::4]).backward()
    optimizer.step()
import sys
names = 'RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK'.split()
seen = [int(os.environ[name]) for name in names], dist.get_backend(), 'torch_xla' in sys.modules
""")
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("seen") == [([n, n, 4, 4, 0], "gloo", False) for n in range(4)]
    assert "plain PyTorch" in cell.text
    assert "3 steps" in cell.text
    assert "Gloo" not in cell.text


def test_a_script_that_makes_and_destroys_its_own_group_works(kernel):
    kernel.run(IMPORTS)
    kernel.run("""%%xla_spawn -n 3 --backend torch --gather totals
import time
totals = []
for _ in range(2):
    dist.init_process_group('nccl', init_method='env://')
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    totals.append(int(total))
    dist.destroy_process_group()
dist.init_process_group('gloo')
if rank == 0:
    dist.send(total, 1); dist.send(total, 2); time.sleep(1.5)
else:
    dist.recv(total, 0)
""")
    assert kernel.value("totals") == [[6, 6]] * 3


def test_what_an_optimizer_imports_is_there_before_the_cell(kernel):
    kernel.run("""%%xla_spawn -n 1 --backend torch --out is_ready
import sys, torch
is_ready = 'torch._dynamo' in sys.modules
torch.optim.SGD([torch.ones(1, requires_grad=True)])
""")
    assert kernel.value("is_ready")
