import torch

from xla_magic.backends.runtime import Runtime


def test_a_kept_scalar_is_read_as_it_was():
    runtime = Runtime(None)
    total = torch.tensor(2)
    kept = runtime.keep(total)
    total += 1
    assert runtime.is_computed([kept.value])
    runtime.read([kept])
    assert (type(kept.value), kept.value) == (float, 2.0)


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
