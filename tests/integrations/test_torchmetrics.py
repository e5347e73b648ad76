"""A metric on several XLA ranks has the value that one plain CPU process gives it."""

import re

import pytest

from tests.cells import IMPORTS, PROBLEM

METRICS = """
import lightning as L, torchmetrics
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score
def score(metric, net, rows=slice(None)):
    metric.update(net(X[rows]).detach(), Y[rows])
    return float(metric.compute())
"""
MODULE = """
class Scored(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.scores = copy.deepcopy(model), []
        self.train_acc, self.acc, self.late = (MulticlassAccuracy(3) for _ in range(3))
        self.group = torchmetrics.MetricCollection({'same': MulticlassAccuracy(3), 'f1': MulticlassF1Score(3)})
        self.auroc = MulticlassAUROC(3)
        self.own = MulticlassAccuracy(3, sync_on_compute=False)
    def training_step(self, batch, _):
        logits = self.net(batch[0])
        self.train_acc(logits, batch[1])
        self.log('train_acc', self.train_acc, on_step=False, on_epoch=True)
        return F.cross_entropy(logits, batch[1])
    def validation_step(self, batch, _):
        self.logits, self.labels = self.net(batch[0]), batch[1]
        self.acc(self.logits, self.labels)
        self.group.update(self.logits, self.labels)
        self.own.update(self.logits, self.labels)
        self.auroc.update(self.logits.cpu(), self.labels.cpu())
        self.log('acc', self.acc)
        self.log_dict(self.group)
    def on_validation_epoch_end(self):
        self.late.update(self.logits, self.labels)
        self.log('late', self.late)
        if self.trainer.is_global_zero:
            self.scores.append([float(self.auroc.compute()), float(self.own.compute())])
        self.auroc.reset()
        self.own.reset()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)
class Counting(L.Callback):
    def __init__(self):
        self.total = torchmetrics.SumMetric()
    def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
        self.total.update(batch[1].cpu().sum())
def fit(**options):
    module, counting = Scored(), Counting()
    best = L.pytorch.callbacks.ModelCheckpoint(filename='{epoch}-{acc:.4f}', monitor='acc', mode='max')
    trainer = L.Trainer(
        max_epochs=2, logger=False, num_sanity_val_steps=0, enable_progress_bar=False, callbacks=[best, counting], **options
    )
    loader = DataLoader(TensorDataset(X, Y), 32 // trainer.world_size)
    trainer.fit(module, loader, loader)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return os.path.basename(best.best_model_path), logged | {'total': float(counting.total.compute())}, module.scores
"""
LOOP = """
metric = MulticlassAccuracy(3).to({place})
metric.update(model(X[{rows}]).detach().to({place}), Y[{rows}].to({place}))
result = float(metric.compute()) if {who} else None
"""


@pytest.fixture
def kernel(frameworks):
    frameworks.run(IMPORTS + PROBLEM + METRICS)
    return frameworks


def test_under_lightning_every_metric_covers_all_ranks(kernel):
    kernel.run(MODULE)
    cell = kernel.run("%%xla_spawn -n 2 --gather results\nresults = fit(accelerator='tpu')")
    assert "\nWarning" not in cell.text
    file, logged, scores = kernel.value("fit(accelerator='cpu', default_root_dir='plain')")
    results = kernel.value("results")
    for their_file, their_logged, _ in results:
        assert (their_file, their_logged) == (file, pytest.approx(logged))
    aurocs, own_scores = zip(*results[0][2], strict=True)
    assert aurocs == pytest.approx([auroc for auroc, _ in scores]), "rank 0 computed it alone"
    assert own_scores != pytest.approx([whole for _, whole in scores])


@pytest.mark.parametrize("place", [pytest.param("device", marks=pytest.mark.stacks), "'cpu'"])
def test_a_loop_is_warned_of_local_scores_and_the_advice_joins_them(kernel, place):
    header = "%%xla_spawn -n 2 --gather result\n"
    loop = LOOP.format(place=place, rows="rank::2", who=True)
    warning = re.search(
        r"Warning.*line 5.* cell with (.*)\. \[local-m", kernel.run(header + loop).text
    )
    auroc = f"MulticlassAUROC(3, compute_on_cpu=True).to({place})"
    uneven = f"auroc = score({auroc}, model, slice(*(0, 9, 32)[rank : rank + 2]))\n"
    assert (
        "\nWarning"
        not in kernel.run(f"{header}{warning[1]}{loop}{uneven}result = [result, auroc]").text
    )
    whole = kernel.value(
        "[score(kind(3), model) for kind in (MulticlassAccuracy, MulticlassAUROC)]"
    )
    assert kernel.value("result") == [pytest.approx(whole)] * 2


@pytest.mark.parametrize("who", ["rank == 0", "rank == 1", "True"])
def test_a_metric_of_the_whole_set_needs_no_other_rank_and_gets_no_warning(kernel, who):
    loop = LOOP.format(place="device", rows=":", who=who)
    assert "\nWarning" not in kernel.run(f"%%xla_spawn -n 2 --gather result{loop}").text
    scores = [score for score in kernel.value("result") if score is not None]
    assert scores[0] == pytest.approx(kernel.value("score(MulticlassAccuracy(3), model)"))
