"""Sharded fine-tuning with real transformers and peft, on a tiny Llama."""

import pytest

from tests.cells import IMPORTS

LLAMA = """
import copy, peft, safetensors.torch, transformers
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
    tie_word_embeddings=True,
)
base = transformers.LlamaForCausalLM(config)
tokens = torch.arange(64).view(8, 8) % 32
rows = [{'input_ids': row, 'labels': row} for row in tokens]
def logits(model):
    return model.eval()(tokens).logits.detach()
untrained = logits(base)
"""
TRAIN = """%%xla_spawn --spmd -n 2 --out model
arguments = transformers.TrainingArguments(
    'out', max_steps=3, learning_rate=0.05, per_device_train_batch_size=8, report_to=[],
    save_strategy='no', dataloader_drop_last=True, fsdp=True, {more}
    fsdp_config=dict(
        xla=True, xla_fsdp_v2=True, xla_fsdp_grad_ckpt={recomputes},
        transformer_layer_cls_to_wrap=['LlamaDecoderLayer'],
    ),
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.save_model('by-trainer')
model.save_pretrained('by-model')
"""


@pytest.fixture
def kernel(frameworks):
    frameworks.run(IMPORTS + LLAMA)
    return frameworks


@pytest.mark.parametrize("lora", [True, False], ids=["LoRA", "whole"])
def test_fsdp_v2_gives_a_plain_trained_model_and_files_that_load(kernel, lora):
    make = "peft.get_peft_model({}, peft.LoraConfig(r=2, task_type='CAUSAL_LM'))" if lora else "{}"
    load = "peft.PeftModel.from_pretrained(copy.deepcopy(base), path)"
    kernel.run(f"model = {make.format('copy.deepcopy(base)')}")
    more = "gradient_checkpointing=True," * lora
    assert "\nWarning" not in kernel.run(TRAIN.format(more=more, recomputes=not lora)).text
    assert len(list(kernel.folder.glob("by-*/*config.json"))) >= 2
    kernel.run(f"""
model.save_pretrained('by-notebook')
paths = ('by-trainer', 'by-model', 'by-notebook')
loaded = [{load if lora else "type(base).from_pretrained(path)"} for path in paths]
""")
    assert kernel.value("float((logits(model) - untrained).abs().max())") > 0.01
    assert (
        kernel.value("[torch.allclose(logits(other), logits(model)) for other in loaded]")
        == [True] * 3
    )
    assert not kernel.value(
        "[m for m in model.modules() if 'xla' in type(m).__module__ or m._backward_hooks]"
    )
    assert kernel.value(
        "list(model.generate(input_ids=tokens[:1], max_new_tokens=2, min_new_tokens=2).shape)"
    ) == [1, 10]


def test_under_fsdp_v2_the_trainer_ends_with_its_best_model(kernel):
    kernel.run("model = base\ndef earliest(_): return {'score': -trainer.state.global_step}")
    more = (
        "save_strategy='steps', save_steps=1, eval_strategy='steps', eval_steps=1, save_only_model=True, "
        "load_best_model_at_end=True, metric_for_best_model='score',"
    )
    cell = TRAIN.replace("save_strategy='no', ", "").format(more=more, recomputes=False)
    kernel.run(cell.replace("=rows", "=rows, eval_dataset=rows, compute_metrics=earliest"))
    kernel.run("saved = [type(base).from_pretrained(f'out/checkpoint-{n}') for n in (1, 3)]")
    assert kernel.value("[torch.allclose(logits(other), logits(model)) for other in saved]") == [
        True,
        False,
    ]


def test_safetensors_takes_xla_tensors(kernel):
    kernel.run("""%%xla_spawn -n 1 --out same
base.to(device)
safetensors.torch.save_file({'a': tokens.to(device) + 1}, 'a.safetensors')
safetensors.torch.save_model(base, 'model.safetensors')
other = type(base)(config).to(device)
safetensors.torch.load_model(other, 'model.safetensors')
same = other.lm_head.weight.cpu().equal(base.lm_head.weight.cpu())
""")
    assert kernel.value(
        "same, safetensors.torch.load_file('a.safetensors')['a'].equal(tokens + 1)"
    ) == (True, True)


@pytest.mark.parametrize("reentrant", [True, False])
def test_torch_utils_checkpoint_recomputes_behind_a_barrier(kernel, reentrant):
    kernel.run(f"""%%xla_spawn -n 1 --out grads,graphs
from torch.utils.checkpoint import checkpoint
layer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 4)).to(device)
grads, graphs = [], []
for run in (layer, lambda x: checkpoint(layer, x, use_reentrant={reentrant})):
    xm.set_rng_state(1)
    layer.zero_grad()
    run(torch.ones(8, 4, device=device, requires_grad=True)).square().sum().backward()
    graphs.append(torch_xla._XLAC._get_xla_tensors_hlo([layer[0].weight.grad]))
    grads.append(layer[0].weight.grad.cpu())
""")
    assert kernel.value("torch.allclose(*grads)")
    assert kernel.value(
        "[('opt-barrier' in graph, graph.count(' tanh(')) for graph in graphs]"
    ) == [
        (False, 1),
        (True, 2),
    ]


def test_fsdp_v2_takes_any_output_and_shards_its_first_batch(kernel):
    kernel.run("""
class Head(nn.Linear):
    def forward(self, x, pack):
        y = super().forward(x)
        return pack(y.sum(), y)
head, x = Head(4, 4), torch.randn(8, 4)
""")
    kernel.run("""%%xla_spawn --spmd -n 2 --out outputs,specs,given
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as FSDPv2
xs.set_global_mesh(xs.Mesh(np.arange(2), (2, 1), ('fsdp', 'tensor')))
given, x = [], x.to(device)
FSDPv2(copy.deepcopy(head), shard_output=lambda output, mesh: given.extend(output))(x, lambda loss, y: {'y': y})
model = FSDPv2(head)
outputs = [
    model(x, lambda loss, y: {'loss': loss, 'y': y})['y'],
    model(x, lambda loss, y: (loss, y))[1],
    model(x, lambda loss, y: [None, {'y': y}])[1]['y'],
]
specs = [torch_xla._XLAC._get_xla_sharding_spec(y) for y in outputs]
model(x, lambda loss, y: loss).backward()
""")
    kernel.run("torch.testing.assert_close(outputs, [head(x, lambda loss, y: y)] * 3)")
    assert kernel.value("specs, given") == (["{devices=[2,1]0,1}"] * 3, ["y"])
