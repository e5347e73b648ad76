import os
import sys
import types

import pytest
import torch

from xla_magic.backends import backend, self_test
from xla_magic.backends.runtime import Runtime, Splitter


def test_a_kept_scalar_is_read_as_it_was():
    runtime = Runtime(None)
    total = torch.tensor(2)
    kept = runtime.keep(total)
    total += 1
    assert runtime.is_computed([kept.value])
    runtime.read([kept])
    assert (type(kept.value), kept.value) == (float, 2.0)


def test_by_default_a_device_is_eager_and_takes_a_whole_batch():
    runtime = Runtime(None)
    assert runtime.memory("cpu") == (None, None) and not runtime.is_compiling()
    assert runtime.compare_graphs(runtime.read_graph(None), runtime.read_graph(None)) is None
    splitter = Splitter()
    batch = splitter.upload(torch.ones(8), "meta")
    assert splitter.readable(batch) is batch and batch.is_meta


def test_a_temporary_variable_is_removed_again(monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    with backend.temporary_variable("PJRT_DEVICE", "CPU"):
        assert os.environ["PJRT_DEVICE"] == "CPU"
    assert "PJRT_DEVICE" not in os.environ


def test_the_self_test_fails_on_a_wrong_result_or_a_missing_partner(monkeypatch, tmp_path):
    cell = types.SimpleNamespace(device=torch.device("cpu"), world_size=1, job=0)
    monkeypatch.setitem(sys.modules, "__main__", cell)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: None)
    monkeypatch.setattr(self_test, "_MEET_SECONDS", 0)
    with pytest.raises(TimeoutError, match="did not run meanwhile"):
        self_test.meet_other_job(0, str(tmp_path))
    cell.world_size = 2  # The all-reduce adds nothing.
    with pytest.raises(ArithmeticError, match="The all-reduce gave 1"):
        self_test.compute(0)
    with pytest.raises(ArithmeticError, match="The trained weights are off"):
        self_test.train(0, "", -1, False)


def test_rare_forms_of_a_log_a_read_and_a_recomputation_work_on_xla(kernel):
    kernel.run("""%%xla_spawn -n 1 --out values
import torch, torch.utils.checkpoint
xla_magic.log(constant=torch.tensor(1.0).to(device))
read = torch.ones(2, device=device).to(torch.zeros(1, dtype=int))
on_host = torch.utils.checkpoint.checkpoint(torch.neg, read, use_reentrant=False)
values = read.tolist(), on_host.tolist()""")
    assert kernel.value("values") == ([1, 1], [-1, -1])
    assert kernel.value("xla_magic.last_run().ranks[0].metrics") == {"constant": [1]}


def test_a_worker_that_makes_a_tensor_on_xla_gets_an_error(kernel):
    error = kernel.fail("""%%xla_spawn -n 1
import torch
list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: torch.ones(2).to(device)))
""").error
    assert "or a tensor that is on it. Keep the data set on the CPU" in error


def test_a_graph_that_has_only_grown_took_another_path(kernel):
    kernel.run("""from xla_magic.backends.torch_xla import graphs
node = graphs._Node('aten::neg', '[2]', ('cell', 1))
old, new = (graphs.CompiledGraph([node] * count, '') for count in (1, 2))
change = graphs.ProfiledRuntime(None).compare_graphs(old, new)""")
    assert "it had 1 operations and now has 2" in kernel.value("str(change)")
