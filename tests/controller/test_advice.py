"""Each known error gets its advice. Errors that can happen here are provoked in real ranks."""

import pytest

from tests.cells import IMPORTS
from tests.kernel import ROOT
from xla_magic.controller.reports import advice

# A cell, and words of the advice that it must get.
PROVOKED = {
    "get_ordinal": ("xm.get_ordinal()", "xr.global_ordinal()"),
    "xrt_world_size": ("xm.xrt_world_size()", "xr.world_size()"),
    "fused": (
        "p = nn.Parameter(torch.ones(1, device=device)); p.sum().backward()\ntorch.optim.AdamW([p], fused=True).step()",
        "Drop fused=True",
    ),
    "memory": ("torch.ones(1 << 44, device=device).cumsum(0)", "The device is out of memory"),
    "secrets": ("import kaggle_secrets", "Secrets can be read only in the notebook"),
    "launcher": (
        "torch_xla._internal.pjrt.run_multiprocess(print)",
        "Call the function directly",
    ),
    "cuda": ("torch.ones(1).cuda()", "Write .to(device) in place of .cuda()"),
    "tpu device": ("torch.device('tpu')", "Write `device`"),
    "host tensor": ("nn.Linear(2, 2)(torch.ones(1, 2, device=device))", "Move it with .to(device)"),
    "no group": ("DistributedSampler(range(4))", "Give DistributedSampler `world_size`"),
    "numpy reduced": ("xm.mesh_reduce('x', np.float32(1), sum)", "Convert NumPy's with .item()"),
    "mesh": (
        "import torch_xla.distributed.spmd as xs\nxs.Mesh(range(8), (8,))",
        "may be the kernel's own",
    ),
    "debugger": ("import bdb\nraise bdb.BdbQuit", "You quit the debugger"),
}
# The same cells after their advice.
FOLLOWED = {
    "get_ordinal": "assert xr.global_ordinal() == rank",
    "xrt_world_size": "assert xr.world_size() == world_size",
    "fused": PROVOKED["fused"][0].replace(", fused=True", ""),
    "memory": "torch.ones(1 << 4, device=device).cumsum(0)",
    "secrets": "assert os.environ['SECRET'] == secret",
    "launcher": "print(rank)",
    "cuda": "torch.ones(1).to(device)",
    "tpu device": "torch.ones(1, device=device)",
    "host tensor": "nn.Linear(2, 2).to(device)(torch.ones(1, 2, device=device))",
    "no group": "DistributedSampler(range(4), world_size, rank)\n"
    "dist.init_process_group('xla', init_method='xla://')\nDistributedSampler(range(4))",
    "numpy reduced": "assert xm.mesh_reduce('x', np.float32(1).item(), sum) == 2",
    "gather objects": "assert xm.mesh_reduce('tag', {'a': rank}, list) == [{'a': 0}, {'a': 1}]",
}
# These need hardware, or a broken installation. The texts are those of the libraries.
QUOTED = {
    "CUDA out of memory. Tried to allocate 2.00 GiB": "The GPU is out of memory",
    "CUDA error: device-side assert triggered": "probably out of range",
    "open(/dev/vfio/0): Device or resource busy": "Another process holds the TPU",
    "Mesh build failed, duplicate coordinate assignment": "do not form a grid",
    "TPU initialization failed: No ba16c7433 device found.": "libtpu found no chip",
    "Internal error when accessing libtpu multi-process lockfile.": "/tmp/libtpu_lockfile",
    "Expected 8 worker addresses, got 1.": "Do not set TPU_PROCESS_*",
    "Failed to establish SliceBuilder grpc channel to localhost:8476": "did not start",
    "InitializeComputationClient() can only be called once.": "failed to open before this",
    "libtpu not found": "libtpu is not installed",
    "_XLAC.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN5torch": "do not match",
    "libpython3.11.so.1.0: cannot open shared object file": "LD_LIBRARY_PATH",
    "You set `devices=1` and `num_nodes=1` in Lightning, but": "devices=world_size",
    "gather objects in TPU is not supported": "Return the objects with --gather",
    "unable to write to file </torch_12_34>: No space left on device": "Use num_workers=0",
    "The system ran out of memory and killed it.": "Every rank holds its own model",
}


@pytest.mark.parametrize("case", PROVOKED)
def test_an_error_in_a_rank_gets_its_advice(kernel, case):
    body, words = PROVOKED[case]
    kernel.run(IMPORTS)
    assert words in kernel.fail(f"%%xla_spawn -n 1\n{body}").error


def test_the_cells_run_once_the_advice_is_followed(kernel):
    kernel.run(IMPORTS + "secret = os.environ['SECRET'] = 'read in the notebook'")
    cell = kernel.run("%%xla_spawn -n 2\n" + "\n".join(FOLLOWED.values()))
    assert "Warning" not in cell.text
    kernel.run(
        "%%xla_spawn --spmd\nimport torch_xla.distributed.spmd as xs\n"
        "count = xr.global_runtime_device_count()\nxs.Mesh(range(count), (count,))"
    )
    kernel.run("del os.environ['SECRET']")


@pytest.mark.parametrize("text", QUOTED)
def test_a_librarys_error_gets_its_advice_and_no_other(simulation, text):
    async def script(rank):
        raise RuntimeError(text)

    report = simulation.run(script, env={"XLA_MAGIC_BUSY_SECONDS": "0"}).report
    (given,) = [line for _, line in advice.TABLE if line in report]
    assert QUOTED[text] in given


def test_every_line_of_advice_has_a_case_here():
    expected = [*QUOTED.values(), *(words for _, words in PROVOKED.values())]
    assert [line for _, line in advice.TABLE if not any(words in line for words in expected)] == []


def test_the_troubleshooting_page_has_a_text_for_every_line_of_advice():
    page = (ROOT / "docs/reference/troubleshooting.md").read_text().replace("| `", "\n")
    assert [line for _, line in advice.TABLE if line not in advice.for_text(page)] == []
