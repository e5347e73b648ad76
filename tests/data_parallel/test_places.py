"""What the source says of the notebook's values, and what a rank's copies then hold."""

import pytest
import torch

from xla_magic.data_parallel import places
from xla_magic.data_parallel.placing import Placer

IDIOM = '"cuda" if torch.cuda.is_available() else "cpu"'
PRELUDE = """
import argparse, copy, dataclasses, functools, types, typing
import torch
from torch import nn
"""


def placed(*cells):
    """Run the cells with no GPU, and place their values. Tensors move to the meta device."""
    cells = [cell.replace("IDIOM", IDIOM) for cell in (PRELUDE, *cells)]
    namespace = {"__name__": "__main__", "_ih": cells}
    for cell in cells:
        exec(compile(cell, "cell", "exec", dont_inherit=True), namespace)
    known = places.find(namespace, {})
    placer = Placer(namespace)
    placer.place([name for name in namespace if name[0] != "_"], known, "meta", {})
    return namespace, placer, known


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("cell", "expression"),
    [
        ("where = IDIOM", "where"),
        ("where = torch.device(IDIOM)", "where"),
        ("gpu = torch.cuda.is_available()\nwhere = 'cuda:0' if gpu else 'cpu'", "where"),
        ("where = 'cpu'\nif torch.cuda.is_available():\n    where = 'cuda'", "where"),
        ("at = IDIOM\nhas_gpu = at == 'cuda'", "has_gpu and at"),
        ("def pick():\n    return IDIOM\nwhere = pick()", "where"),
        ("first = IDIOM\nlr, second = 0.1, torch.device(first)", "second"),
        ("class CFG:\n    where = IDIOM", "CFG.where"),
        ("class CFG:\n    where = 'cpu'\nCFG.where = IDIOM", "CFG.where"),
        ("@dataclasses.dataclass(frozen=True)\nclass C:\n    at: str = IDIOM\nc = C()", "c.at"),
        ("@dataclasses.dataclass\nclass C:\n    at: str = IDIOM", "C().at"),
        ("class C(typing.NamedTuple):\n    at: str\nc = C(IDIOM)", "c.at"),
        ("cfg = {'train': {'where': IDIOM}}", "cfg['train']['where']"),
        ("cfg = dict(where=IDIOM)", "cfg['where']"),
        ("cfg = types.SimpleNamespace(where=IDIOM)", "cfg.where"),
        ("@torch.no_grad()\ndef f(x=1, at=IDIOM):\n    return at", "f()"),
        ("where = IDIOM\ndef f(*, at=where):\n    return at", "f()"),
        (
            "class T:\n    def __init__(self, at):\n        self.at = at\nts = [T(IDIOM)]",
            "ts[0].at",
        ),
        (
            "p = argparse.ArgumentParser()\np.add_argument('--device', default=IDIOM)\n"
            "args = p.parse_args([])",
            "args.device",
        ),
    ],
)
def test_the_cuda_idiom_gives_the_gpu(cell, expression):
    assert str(eval(expression, placed(cell)[0])) == "cuda"


@pytest.mark.parametrize(
    ("cell", "expression"),
    [
        ("offload_device = 'cpu'", "offload_device"),
        ("device = torch.device('cpu')", "device"),
        ("cfg = {'device': 'cpu', 'other': device}", "cfg['device']"),
        ("def f(device='cpu'):\n    return device\nf(device)", "f()"),
        (
            "class D:\n    def __init__(self, device):\n        self.device = device\nd = D('cpu')",
            "d.device",
        ),
        ("x = torch.ones(2)", "x.device"),
        ("x = torch.ones(2).to(device).cpu()", "x.device"),
        ("x = torch.ones(2).to(device).to('cpu')", "x.device"),
        ("x = torch.ones(len(torch.ones(2).to(device)))", "x.device"),
        ("cfg = {'device': device, 'n': 2}\nx = torch.ones(cfg['n'])", "x.device"),
        ("x = torch.ones(2)\ndef f(x):\n    x = x.to(device)\nf(x)", "x.device"),
        ("net = nn.Linear(1, 1).to(device)\nnet.cpu()", "net.bias.device"),
    ],
)
def test_what_is_meant_for_the_host_stays_there(cell, expression):
    assert str(eval(expression, placed("device = IDIOM", cell)[0])) == "cpu"


@pytest.mark.parametrize(
    ("cell", "expression"),
    [
        ("x = torch.ones(2, device=device)\ny = (1 - x).sqrt()", "y"),
        ("net = nn.Linear(1, 1)\nnet.to(device)\ntwin = copy.deepcopy(net)", "twin.bias"),
        ("nets = [nn.Linear(1, 1).to(device) for _ in range(2)]", "nets[1].bias"),
        ("def build():\n    return nn.Linear(1, 1).to(device)\nnet = build()", "net.bias"),
        ("x = torch.ones(2).to(device)\ndata = torch.utils.data.TensorDataset(x)", "data[0][0]"),
    ],
)
def test_what_an_earlier_cell_put_on_the_gpu_is_on_the_device(cell, expression):
    assert eval(expression, placed("device = IDIOM", cell)[0]).is_meta


def test_results_go_back_as_the_notebook_had_them_and_kept_ranks_go_on_with_the_gpu():
    cell = "cfg = dict(at=IDIOM, amp=torch.cuda.is_available(), fixed='cuda')"
    namespace, placer, known = placed(cell)
    placer.restore(["cfg"], known)
    assert namespace["cfg"] == {"at": "cpu", "amp": False, "fixed": "cuda"}
    placer.resume()
    assert namespace["cfg"] == {"at": "cuda", "amp": True, "fixed": "cuda"}
