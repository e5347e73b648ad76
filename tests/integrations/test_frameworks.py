import pytest

from tests import slow_cells
from tests.cells import IMPORTS, LIGHTNING, PROBLEM

SHARDED = "sorted(sum(seen, [])) == list(range(32)) and all(len(item) == 16 for item in seen)"
DATA = "data = TensorDataset(X, Y, torch.arange(32))\nseen = []\n"
LOOP = """
for epoch in range(3):
    for x, y, index in loader:
        seen = index.tolist()
        optimizer.zero_grad()
        {}.backward(F.cross_entropy(net(x), y))
        optimizer.step()
states = model.state_dict()
"""


@pytest.fixture
def kernel(frameworks):
    frameworks.run(IMPORTS + PROBLEM + DATA)
    return frameworks


@pytest.mark.stacks
def test_lightning_trains_a_module_from_an_earlier_cell(kernel):
    kernel.run(LIGHTNING + "module, loader = Module(), DataLoader(data, 16)")
    cell = kernel.run("""%%xla_spawn -n 2 --out module --gather seen,states,is_zero
trainer = L.Trainer(accelerator='tpu', devices=2, max_epochs=3, logger=False)
trainer.fit(module, loader)
states, is_zero = module.state_dict(), trainer.is_global_zero
""")
    assert kernel.value(SHARDED)
    assert max(kernel.value("[distance(item) for item in (module, *states)]")) < 1e-4
    assert kernel.value("is_zero, type(module) is Module") == ([True, False], True)
    assert len(list(kernel.folder.glob("checkpoints/*.ckpt"))) == 1
    assert "Epoch 2" in kernel.value("xla_magic.last_run().ranks[0].pulse.bars[0].label")
    assert "\nWarning" not in cell.text


def test_lightning_names_a_wrong_number_of_devices(kernel):
    cell = kernel.fail(
        "%%xla_spawn -n 2\nimport lightning as L\nL.Trainer(accelerator='tpu', devices=8)"
    )
    assert "--nprocs 8" in cell.error


def test_fabric_trains(kernel):
    kernel.run(f"""%%xla_spawn -n 2 --gather seen,states
import lightning as L
fabric = L.Fabric(accelerator='tpu', devices=2)
fabric.launch()
net, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))
loader = fabric.setup_dataloaders(DataLoader(data, 16))
{LOOP.format("fabric")}""")
    assert kernel.value(SHARDED)
    assert max(kernel.value("[distance(item) for item in states]")) < 1e-4


def test_fabric_trains_with_fsdp(kernel):
    kernel.run(f"""%%xla_spawn -n 2 --gather seen,logits
import lightning as L
fabric = L.Fabric(accelerator='tpu', devices=2, strategy='xla_fsdp')
fabric.launch()
net = fabric.setup_module(model)
optimizer = fabric.setup_optimizers(torch.optim.SGD(net.parameters(), 0.5))
loader = fabric.setup_dataloaders(DataLoader(data, 16))
{LOOP.format("fabric")}
with torch.no_grad(): logits = net(X.to(device))""")
    assert kernel.value(SHARDED)
    assert kernel.value("max(float((item - expected(X)).abs().max()) for item in logits)") < 1e-4


def test_notebook_launcher_in_a_cell_calls_its_function_on_each_rank(kernel):
    kernel.run("""%%xla_spawn -n 2 --gather seen
from accelerate import Accelerator, notebook_launcher
def main(tag):
    accelerator = Accelerator()
    seen.append((tag, accelerator.process_index, accelerator.num_processes))
notebook_launcher(main, args=('a',), num_processes=8)""")
    assert kernel.value("seen") == [[("a", 0, 2)], [("a", 1, 2)]]


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.stacks), "torch"])
def test_accelerate_trains(kernel, backend):
    kernel.run(f"""%%xla_spawn -n 2 --gather seen,states --backend {backend}
from accelerate import Accelerator
accelerator = Accelerator()
sgd = torch.optim.SGD(model.parameters(), 0.5)
net, optimizer, loader = accelerator.prepare(model, sgd, DataLoader(data, 16))
{LOOP.format("accelerator")}""")
    assert kernel.value(SHARDED)
    assert max(kernel.value("[distance(item) for item in states]")) < 1e-4


@pytest.mark.stacks
def test_the_transformers_trainer_trains_with_its_defaults(kernel):
    kernel.run("""
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
                    intermediate_size=8)
bert = BertForSequenceClassification(config)
before = bert.classifier.weight.detach().clone()
rows = [{'input_ids': torch.full((4,), n), 'labels': n % 2} for n in range(32)]
class Watched(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        seen.extend(inputs['input_ids'][:, 0].tolist())
        return super().compute_loss(model, inputs, *args, **kwargs)
""")
    cell = kernel.run("""%%xla_spawn -n 2 --out bert --gather seen,heads
arguments = TrainingArguments('out', num_train_epochs=1, learning_rate=0.01, report_to=[])
Watched(bert, arguments, train_dataset=rows).train()
heads = bert.classifier.weight
""")
    assert kernel.value(SHARDED)
    assert kernel.value("heads[0].equal(heads[1]), heads[0].equal(before)") == (True, False)
    assert "2/2" in cell.html
    assert "\nWarning" not in cell.text


def test_a_pretrained_model_gives_its_hidden_states_in_the_ranks_and_afterwards(kernel):
    kernel.run("""
from transformers import BertConfig, BertModel
config = BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
                    intermediate_size=8)
BertModel(config).save_pretrained('tiny')
unused, used, ids = BertModel.from_pretrained('tiny'), BertModel.from_pretrained('tiny'), Y[None]
def states(bert): return bert.eval()(ids.to(bert.device), output_hidden_states=True).hidden_states
first = states(used)
""")
    kernel.run("""%%xla_spawn -n 1 --out seen,unused
seen = [states(item.to(device).train()) for item in (unused, used)]
""")
    kernel.run("torch.testing.assert_close([*seen, states(unused)], [first] * 3)")


def test_accelerate_knows_the_last_batch_despite_prefetching(kernel):
    kernel.run("""%%xla_spawn -n 2 --out seen,synced
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2)
net, loader = accelerator.prepare(model, DataLoader(torch.arange(21.), 4))
seen, synced = [], []
for batch in loader:
    time.sleep(0.1)
    with accelerator.accumulate(net):
        synced.append(accelerator.sync_gradients)
    seen += accelerator.gather_for_metrics(batch).tolist()
""")
    assert kernel.value("seen, synced") == (list(range(21)), [False, True, True])


@pytest.mark.parametrize(
    "made",
    [
        "from transformers import TrainingArguments\nthing = TrainingArguments('out')",
        "from accelerate import Accelerator\nthing = Accelerator()",
        "import lightning\nthing = lightning.Trainer(accelerator='cpu', logger=False)",
    ],
    ids=["TrainingArguments", "Accelerator", "Trainer"],
)
def test_what_took_its_world_from_the_kernel_is_refused_by_name(kernel, made):
    kernel.run(made)
    error = kernel.fail("%%xla_spawn -n 2\nprint(thing)", "UsageError").error
    assert "`thing` was built in the notebook" in error
    assert "create it in the cell" in error


@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_trainer_saves_and_stops_by_its_own_means(kernel, library):
    kernel.run(
        LIGHTNING
        + """
import transformers
def pause(step):
    if step == 3 and not resumes:
        open(f'paused-{library}', 'w')
        while not xla_magic.worker.context.hook(xla_magic.worker.coordination.orderly_stop.OrderlyStop).wanted:
            time.sleep(0.01)
    steps.append(step)
class Pause(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        pause(state.global_step)
class Paused(Module):
    def on_train_batch_start(self, *_):
        pause(self.global_step)
class WithLoss(Net):
    def forward(self, x, labels):
        return {'loss': F.cross_entropy(super().forward(x), labels)}
"""
        + f"library, resumes, steps = {library!r}, False, []"
    )
    cell = (
        "%%xla_spawn -n 2 --out steps\n"
        + {
            "transformers": """
arguments = transformers.TrainingArguments('out', max_steps=90, per_device_train_batch_size=2, report_to=[], logging_steps=10)
rows = [{'x': x, 'labels': y} for x, y in zip(X, Y)]
trainer = transformers.Trainer(WithLoss(), arguments, train_dataset=rows, callbacks=[Pause()])
trainer.train(resume_from_checkpoint=resumes)
""",
            "lightning": """
Paused.on_before_backward = lambda self, loss: self.log('loss', loss)
trainer = L.Trainer(accelerator='tpu', max_steps=90, logger=False, enable_progress_bar=False)
trainer.fit(Paused(), DataLoader(data, 2), ckpt_path='checkpoints/last.ckpt' if resumes else None)
""",
        }[library]
    )
    running = kernel.start(cell)
    kernel.wait_for(f"paused-{library}")
    kernel.interrupt()
    assert "To go on, run the cell with trainer." in kernel.finish(running).error
    kernel.run("resumes = True")
    kernel.run(cell)
    first, *_, last = kernel.value("steps")
    assert 3 < first < 40 and last == 89
    logged = kernel.value("[row for row in xla_magic.last_run().history() if 'loss' in row]")
    assert logged[-1]["step"] == 90 and 0 < logged[-1]["loss"] < 3


@pytest.mark.parametrize("name", slow_cells.FRAMEWORK_CASES)
def test_a_trainers_slowness_has_its_cause(kernel, name):
    kernel.run(slow_cells.SETUP)
    case = slow_cells.FRAMEWORK_CASES[name]
    kernel.run(case.cell())
    where, kind, _ = kernel.value(slow_cells.ADVISED)[0]
    assert (where, kind) == (f"line {case.line}", case.kind)


def test_a_model_comes_back_without_accelerates_mixed_precision(kernel):
    kernel.run("""%%xla_spawn -n 1 --out model,was_wrapped --backend xla
import accelerate
accelerator = accelerate.Accelerator(mixed_precision='bf16')
accelerator.native_amp = True  # It is off on XLA's CPU device, and on for a TPU or a GPU.
model = accelerator.prepare(model)
model.out.bias.data.fill_(2)
was_wrapped = 'forward' in vars(model)""")
    assert kernel.value("was_wrapped, 'forward' in vars(model)") == (True, False)
    assert kernel.value("model.out.bias.tolist(), str(model(X).dtype)") == (
        [2] * 3,
        "torch.float32",
    )


def test_hugging_faces_bars_stay_off(kernel):
    kernel.run("import huggingface_hub.utils as hub, transformers.utils.logging as logs")
    look = "hub.are_progress_bars_disabled(), logs.is_progress_bar_enabled()"
    for switch in (
        "logs.disable_progress_bar()",
        "hub.enable_progress_bars()",
        "logs.enable_progress_bar()",
    ):
        kernel.run(switch)
        kernel.run(f"%%xla_spawn -n 1 --out seen\nseen = {look}")
        assert kernel.value("seen") == kernel.value(look)


def test_a_trainer_that_is_stopped_and_may_not_save_says_so(kernel):
    error = kernel.fail("""%%xla_spawn -n 1
import signal, transformers
class Stopping(Net):
    def forward(self, x, labels):
        if self.training and trainer.state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return {'loss': F.cross_entropy(super().forward(x), labels), 'logits': x}
arguments = transformers.TrainingArguments(
    'out', max_steps=900, report_to=[], eval_strategy='steps', eval_steps=1, save_strategy='best', metric_for_best_model='score'
)
rows = [{'x': x, 'labels': y} for x, y in zip(X[:8], Y)]
trainer = transformers.Trainer(Stopping(), arguments, None, rows, rows, compute_metrics=lambda _: {'score': 0})
trainer.train()""").error
    assert "save_strategy did not let it save" in error
