from tests.cells import IMPORTS

XMP = "import torch_xla.distributed.xla_multiprocessing as xmp\n"
OPEN_TPU = "import torch, torch_xla; print(torch.ones(1, device='xla').item(), torch_xla.runtime.device_type(), torch_xla.device_count())"


def test_a_device_and_a_model_made_in_the_kernel_arrive_on_each_ranks_device(new_kernel):
    kernel = new_kernel("kaggle")
    cell = kernel.run(
        "import os\nos.environ['PJRT_DEVICE'] = 'TPU'" + IMPORTS + "device = xm.xla_device()\n"
        "model = nn.Linear(2, 1).to(device)\nhome = device"
    )
    assert cell.printed.count("XLA in ordinary cells runs on CPU") == 1
    cell = kernel.run(
        "%%xla_spawn --gather seen\nseen = home == device == model.weight.device, xr.device_type(), "
        "model(torch.ones(2, device=device)).item()"
    )
    assert "Warning" not in cell.text
    value = kernel.value("model(torch.ones(2, device=device)).item()")
    assert kernel.value("seen") == [(True, "TPU", value)] * 8
    cell = kernel.run(
        "for _ in range(30):\n    home_sum = model.weight + 1\n    torch_xla.sync(wait=True)"
    )
    assert "XLA steps on CPU" in cell.printed
    assert "1.0 TPU 8" in kernel.run(f'!{{sys.executable}} -c "{OPEN_TPU}"').printed
    assert "world of one" in kernel.run("xr.world_size()").printed
    assert "world of one" not in kernel.run("xr.global_ordinal()").printed
    kernel.run(XMP + "def main(index): open(f'{index}.txt', 'w').write(xr.device_type())")
    kernel.run("xmp.spawn(main, args=(), nprocs=8, start_method='fork')")
    assert [path.read_text() for path in kernel.folder.glob("*.txt")] == ["TPU"] * 8
    assert "1, 2, 4 or 8" in kernel.fail("xmp.spawn(main, nprocs=3)", "UsageError").error


def test_an_old_notebook_that_spawns_once_for_each_fold_works(kernel):
    kernel.run(IMPORTS + XMP)
    kernel.run(
        "def run(index, tag):\n"
        "    total = xm.mesh_reduce('total', fold * 10 + index, sum)\n"
        "    if index == 0: open(f'{tag}{fold}', 'w').write(str(total))\n"
        "    xm.rendezvous('end')\n"
        "for fold in range(8):\n    xmp.spawn(run, args=('f',), nprocs=2, start_method='fork')\n"
        "torch_xla.launch(run, args=('launched',))"
    )
    assert [int((kernel.folder / f"f{n}").read_text()) for n in range(8)] == list(range(1, 160, 20))
    assert (kernel.folder / "launched7").read_text() == "141"


def test_with_the_takeover_off_the_kernel_takes_the_tpu_and_is_told_to_restart(new_kernel):
    kernel = new_kernel("v4-8", env={"XLA_MAGIC_TAKEOVER": "0"})
    kernel.run(IMPORTS + XMP + "torch.ones(1, device='xla').item()")
    assert "Unsupported nprocs" in kernel.fail("xmp.spawn(print, nprocs=4)", "ValueError").error
    error = kernel.fail("%%xla_spawn\n1", "UsageError").error
    assert "This kernel holds the TPU" in error
    assert "%load_ext xla_magic first" in error
    cell = kernel.run("del os.environ['XLA_MAGIC_TAKEOVER']\n%reload_ext xla_magic")
    assert "holds the TPU already" in cell.printed
    kernel.run("%unload_ext xla_magic")
    assert "Unsupported nprocs" in kernel.fail("xmp.spawn(print, nprocs=4)", "ValueError").error
