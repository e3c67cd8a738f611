"""Logged values, metrics and outputs."""

import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F

from tests.lightning.cases.base import Case, Prediction


class Logging(Case):
    def observe(self, logits, y, loss, stage):
        hits = logits.argmax(1) == y
        for reduce_fx in ("mean", "sum", "max", torch.min):
            name = f"{stage}_{getattr(reduce_fx, '__name__', reduce_fx)}"
            values = {
                f"{name}_of_losses": loss,
                f"{name}_of_accuracies": hits.float().mean(),
                f"{name}_of_counts": hits.sum().float(),
                f"{name}_of_peaks": logits.max(),
                f"{name}_of_sizes": float(len(y)),
            }
            self.log_dict(values, on_epoch=True, reduce_fx=reduce_fx)
        self.log(f"{stage}_masked", (hits & (y > 0)).sum() / (y >= 0).sum())
        self.log(f"{stage}_norm", self.head.weight.square().sum())
        self.log(f"{stage}_constant", 0.25, True)
        if (y == 1).any():
            self.log(f"{stage}_rare", logits[y == 1].mean())


class Metrics(Case):
    def build(self):
        def collection(prefix):
            members = [tm.Precision, tm.Recall, tm.AUROC]
            made = [m("multiclass", num_classes=3, average="macro") for m in members]
            return tm.MetricCollection(made, prefix=prefix)

        self.f1 = tm.F1Score("multiclass", num_classes=3, average="macro")
        self.groups = nn.ModuleDict({f"{s}_": collection(f"{s}_") for s in ("train", "val")})
        self.mean_loss = tm.MeanMetric()
        self.rare = tm.SumMetric()

    def observe(self, logits, y, loss, stage):
        self.log(f"{stage}_batch_f1", self.f1(logits, y))
        self.log(f"{stage}_f1_so_far", self.f1.compute())
        group = self.groups[f"{stage}_"]
        group.update(logits.softmax(1), target=y)
        self.log_dict(group, on_step=False, on_epoch=True)
        if (y == 1).any():
            self.rare.update(logits[y == 1, 0])
        self.mean_loss(loss, weight=len(y))
        self.log(f"{stage}_mean_loss", self.mean_loss)

    def on_train_epoch_end(self):
        self.log("rare", self.rare.compute())


class Outputs(Case):
    def predict_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        return {
            "pair": Prediction(logits, y),
            "list": [logits.cpu(), y],
            "names": [f"class {label}" for label in y.tolist()],
            "labels": y.tolist(),
            "array": logits.cpu().numpy(),
            "selected": logits[y == 1],
            "time first": logits.expand(7, -1, -1),
            "weights": self.head.weight,
            "nested": {"mean": logits.mean(), "sum": logits.sum().item(), "none": None},
            "count": len(y),
            "hits": (logits.argmax(1) == y).sum().item(),
            "index": batch_idx,
            "text": "same",
        }

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            return None
        return {"loss": self.step(batch, "train"), "rows": batch[1], "count": len(batch[1])}


class DerivedValues(Case):
    sizes = (12, 10, 6, 2)  # Some shards have as many samples as a layer has rows.

    def build(self):
        self.matrix = tm.ConfusionMatrix("multiclass", num_classes=3)

    def observe(self, logits, y, loss, stage):
        guess, error = logits.argmax(1), F.mse_loss(logits, F.one_hot(y, 3).float())
        right, wrong = ((guess == 1) & (y == 1)).sum(), ((guess == 1) & (y != 1)).sum()
        total = 0
        for term in (F.cross_entropy(logits, y.clamp(max=1), ignore_index=0), 0.3 * error):
            total += term
        values = {
            "perplexity": torch.exp(loss),
            "rmse": error.sqrt().item(),
            "psnr": 10 * torch.log10(1 / error),
            "precision": right / (right + wrong + 1e-6),
            "percent": 100 * (guess == y).sum() / len(y),
            "accuracy": (guess == y).sum().item() / len(y),
            "norm": logits.square().sum().sqrt(),
            "elements": float(logits.size(0) * 6),
            "total": total,
            "decay": sum(weight.square().sum() for weight in self.parameters()),
            "head": self.head.weight.abs().sum(),
            "diagonal": self.matrix(guess, y).diag().sum().float(),
            "seen": self.matrix.confmat.sum().float(),
        }
        self.log_dict({f"{stage}_{name}": value for name, value in values.items()})


class Squeezed(Case):
    """`squeeze()` takes the batch dimension from a shard of one sample."""

    sizes = (10, 5, 3, 2)
    kept = ("scores",)

    def build(self):
        self.scores, self.error = [], tm.MeanSquaredError()

    def forward(self, x):
        return super().forward(x)[:, :1].squeeze()

    def criterion(self, scores, y):
        return (scores - y).square().mean()

    def observe(self, scores, y, loss, stage):
        self.scores.append(scores.detach())
        self.log(f"{stage}_error", self.error(scores, y.squeeze().float()))


class Detections(Case):
    """A result for each sample, which all end up on the first device."""

    def predict_step(self, batch, batch_idx):
        return [{"scores": row[row > 0]} for row in self(batch[0])]

    def on_predict_batch_end(self, outputs, *args):
        assert {found["scores"].device for found in outputs} == {self.device}
