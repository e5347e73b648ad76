"""Code as people write it for one GPU gives, on several ranks, what one plain CPU process gives."""

import contextlib
import inspect

import pytest

from tests.cells import IMPORTS, LIGHTNING, PROBLEM
from xla_magic.integrations.accelerate import take_over_launcher
from xla_magic.patches.patcher import Patcher

TINY_BERT = """
import transformers
torch.manual_seed(0)
words = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', *'abcdef']
transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained('tiny')
config = transformers.BertConfig(
    vocab_size=11, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
)
transformers.BertModel(config).save_pretrained('tiny')
"""


@pytest.fixture
def kernel(frameworks):
    frameworks.run(IMPORTS + PROBLEM)
    return frameworks


@pytest.mark.stacks
def test_a_file_loads_onto_the_ranks_device(kernel):
    kernel.run("""%%xla_spawn -n 1
net = copy.deepcopy(model).to(device)
optimizer = torch.optim.Adam(net.parameters())
net(X.to(device)).sum().backward()
optimizer.step()
saved = {'net': net.state_dict(), 'optimizer': optimizer.state_dict(), 'pair': (X, [Y])}
for save, where in ((torch.save, device), (xm.save, 'xla'), (torch.save, None), (torch.save, 'cpu')):
    save(saved, 'all.pt')
    loaded = torch.load('all.pt', map_location=where)
    bias = loaded['net']['out.bias']
    assert bias.is_xla == (where != 'cpu') and bias.cpu().equal(net.out.bias.cpu())
    assert loaded['pair'][1][0].is_xla == (where in (device, 'xla'))
    assert loaded['optimizer']['state'][0]['step'].is_cpu
torch.save([X, {'again': X}], 'twice.pt')
first, others = torch.load('twice.pt', device)
assert first.is_xla and others['again'] is first
torch.save(model, 'whole.pt')
assert torch.load('whole.pt', device, weights_only=False).out.bias.is_xla""")


@pytest.mark.stacks
def test_inference_mode_is_no_grad(kernel):
    kernel.run("""
@torch.inference_mode()
def predict(x):
    return model(x[:4]).view(-1)
""")
    kernel.run("""%%xla_spawn -n 1 --out results,modes
x, modes = X.to(device), []
model.to(device)
with torch.inference_mode():
    results = [model(x[:4]).view(-1)]
    modes.append(torch.is_grad_enabled())
    with torch.inference_mode(False):
        modes.append(torch.is_grad_enabled())
    modes.append(torch.is_grad_enabled())
results += [predict(x), torch.compile(predict, backend='openxla')(x)]
modes += [torch.is_grad_enabled(), any(result.requires_grad for result in results)]
""")
    kernel.run("torch.testing.assert_close(results, [predict(X)] * 3)")
    assert kernel.value("modes") == [False, True, False, True, False]


def test_a_sentence_transformer_encodes(kernel):
    kernel.run(f"""{TINY_BERT}
from sentence_transformers import SentenceTransformer
encoder, texts = SentenceTransformer('tiny', device='cpu'), ['a b', 'c d e', 'f']
""")
    kernel.run("%%xla_spawn -n 1 --out vectors\nvectors = encoder.to(device).encode(texts)")
    kernel.run("torch.testing.assert_close(vectors, encoder.encode(texts))")


@pytest.mark.stacks
def test_attention_under_autocast_takes_mixed_types(kernel):
    kernel.run("""
def attend(device):
    query = X.view(1, 4, 8, 6).to(device).requires_grad_()
    mask = X.flatten()[:64].view(8, 8).to(device)
    with torch.autocast(query.device.type, torch.bfloat16):
        mixed = F.scaled_dot_product_attention(query, query, query.bfloat16(), attn_mask=mask, scale=0.3)
        causal = F.scaled_dot_product_attention(query, query, query, is_causal=True)
    (mixed + causal).sum().backward()
    return mixed, causal, query.grad, F.scaled_dot_product_attention(query, query, query)
""")
    kernel.run("%%xla_spawn -n 1 --out results\nresults = attend(device)")
    kernel.run("torch.testing.assert_close(results, attend('cpu'), atol=0.1, rtol=0.05)")


def test_lightnings_ddp_notebook_trains_fold_after_fold(kernel):
    kernel.run(f"{LIGHTNING}\ndata, seen = TensorDataset(X, Y, torch.arange(32)), []")
    cell = """
states = []
for strategy in ('ddp_notebook', 'ddp_notebook_find_unused_parameters_true', 'ddp_spawn'):
    module = copy.deepcopy(Module())
    trainer = L.Trainer(devices=2, strategy=strategy, max_epochs=3, logger=False)
    trainer.fit(module, DataLoader(data, 16))
    states += [module.state_dict(), torch.load(trainer.checkpoint_callback.best_model_path)['state_dict']]
fabric = L.Fabric(accelerator='cpu', devices=2, strategy='ddp_notebook')
total = fabric.launch(lambda fabric: fabric.all_reduce(torch.tensor(1.), reduce_op='sum').item())
"""
    header = "%%xla_spawn -n 2 --backend torch --gather states,seen,total"
    assert "\nWarning" not in kernel.run(header + cell).text
    assert max(kernel.value("[distance(state) for state in sum(states, [])]")) < 1e-5
    assert kernel.value("sorted(sum(seen, [])), total") == (sorted([*range(32)] * 3), [2, 2])
    wrong = cell.replace("devices=2", "devices=4")
    assert "devices=world_size" in kernel.fail(header + wrong).error


def test_notebook_launcher_in_an_ordinary_cell_trains_on_our_ranks(kernel):
    kernel.run("""
from accelerate import Accelerator, notebook_launcher
def main(rate):
    accelerator = Accelerator()
    loader = DataLoader(TensorDataset(X, Y), 32 // accelerator.num_processes)
    net, sgd, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), rate), loader)
    for epoch in range(3):
        for x, y in loader:
            sgd.zero_grad()
            accelerator.backward(F.cross_entropy(net(x), y))
            sgd.step()
    accelerator.save(net.state_dict(), 'weights.pt')
""")
    cell = kernel.run("notebook_launcher(main, args=(0.5,), num_processes=2)")
    assert "2 ranks on CPU (torch_xla)" in cell.text
    assert "\nWarning" not in cell.text
    assert kernel.value("distance(torch.load('weights.pt'))") < 1e-5
    kernel.run("pids = []\nnotebook_launcher(lambda: pids.append(os.getpid()), num_processes=1)")
    assert kernel.value("pids") == [kernel.pid]


def test_a_notebook_launcher_that_was_imported_earlier_is_taken_over_and_given_back():
    from accelerate import notebook_launcher

    counts = []
    with contextlib.closing(Patcher()) as patcher:
        take_over_launcher(patcher, lambda function, args, count: counts.append(count))
        notebook_launcher(print, (), 8, "no")
        notebook_launcher(function=print)
    assert counts == [8, None]
    assert "num_processes" in inspect.signature(notebook_launcher).parameters
