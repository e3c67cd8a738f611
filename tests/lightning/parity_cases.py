"""LightningModules and batches as people write them. Each must give one CPU's result."""

import dataclasses
from collections import defaultdict, namedtuple

import pytorch_lightning as pl
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

CASES = {}
# Uneven over 3 and 4 devices, even over 2 and 4, and fewer samples than devices.
SIZES = (10, 8, 2, 1)


def rows(size, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 6, generator=generator)
    return x, torch.randint(3, (size,), generator=generator)


class Case(pl.LightningModule):
    """By default a classifier with a mean loss. Subclasses change one thing."""

    strategies = ("npu_dp", "npu_dp_forward")
    trainer_options = {}  # noqa: RUF012
    strategy_options = {}  # noqa: RUF012
    sizes = SIZES
    kept = ()
    """Attributes to compare after the run."""

    def __init_subclass__(cls):
        CASES[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        self.head = nn.Linear(6, 3)
        self.build()

    def build(self):
        pass

    def batches(self):
        return [self.collate(*rows(size, seed)) for seed, size in enumerate(self.sizes)]

    def collate(self, x, y):
        return [x, y]

    def unpack(self, batch):
        return batch

    def forward(self, x):
        return self.head(self.body(x))

    def criterion(self, logits, y):
        return F.cross_entropy(logits, y)

    def observe(self, logits, y, loss, stage):
        pass

    def step(self, batch, stage):
        x, y = self.unpack(batch)
        logits = self(x)
        loss = self.criterion(logits, y)
        self.log(f"{stage}_loss", loss, on_step=True, on_epoch=True, batch_size=len(x))
        self.observe(logits, y, loss, stage)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, "val")

    def predict_step(self, batch, batch_idx):
        return self(self.unpack(batch)[0])

    def configure_optimizers(self):
        # Decay and momentum would move a parameter that got zeros for a gradient instead of None.
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


# Losses


class MeanLoss(Case):
    pass


class SumLoss(Case):
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y, reduction="sum")

    def observe(self, logits, y, loss, stage):
        self.log_dict({f"{stage}_number": loss.item(), f"{stage}_detached": loss.detach()})


class SumByHand(Case):
    def criterion(self, logits, y):
        return (logits - F.one_hot(y, 3)).square().sum()


class LossWithOneRow(Case):
    def training_step(self, batch, batch_idx):
        return self.step(batch, "train").view(1)


class MeanOfSelection(Case):
    def criterion(self, logits, y):
        return logits[:, :2][F.one_hot(y, 3)[:, :2] == 0].square().mean()


class StackedMeans(Case):
    def criterion(self, logits, y):
        terms = torch.stack([F.cross_entropy(logits, y), logits.square().mean()])
        return (terms * torch.tensor([1.0, 0.1], device=self.device)).sum()


class SumOfFeatureMeans(Case):
    def criterion(self, logits, y):
        return (logits - F.one_hot(y, 3)).square().mean(0).sum()


class IgnoredTargets(Case):
    """The first shard is all padding, on any number of devices."""

    def collate(self, x, y):
        y[: (len(y) + 1) // 2 if len(y) > 1 else 0] = -100
        y[6:7] = -100
        return [x, y]

    def observe(self, logits, y, loss, stage):
        self.log(f"{stage}_number", loss.item())


class SmoothedLabels(IgnoredTargets):
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y, label_smoothing=0.1)


class SmoothedSum(IgnoredTargets):
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y, label_smoothing=0.1, reduction="sum")


class ClassWeights(Case):
    def build(self):
        self.loss = nn.CrossEntropyLoss(weight=torch.tensor([0.2, 1.0, 3.0]))

    def criterion(self, logits, y):
        return self.loss(logits, y)


class ToldSum(Case):
    strategy_options = {"loss_reduction": "sum"}  # noqa: RUF012
    strategies = ("npu_dp",)

    def criterion(self, logits, y):
        return F.cross_entropy(logits, y, reduction="sum") + 0.1 * logits.square().sum()


class ToldWeights(IgnoredTargets):
    strategy_options = {"loss_reduction": lambda shard: (shard[1] >= 0).sum()}  # noqa: RUF012
    strategies = ("npu_dp",)

    def criterion(self, logits, y):
        return 2 * F.cross_entropy(logits, y)

    def observe(self, logits, y, loss, stage):
        self.log(f"{stage}_loss_as_number", loss.item())


class Contrastive(Case):
    strategies = ("npu_dp_forward",)

    def criterion(self, logits, y):
        return F.cross_entropy(logits @ logits.T, torch.arange(len(y), device=self.device))


class ManualOptimization(Case):
    strategies = ("npu_dp_forward",)
    strategy_options = {"modules": ["body", "head"]}  # noqa: RUF012

    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.step(batch, "train") + self(-batch[0]).mean())
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.body, self.head)]


class GradientPenalty(Case):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        [slope] = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return self.step(batch, "train") + slope.square().mean()


# Logging, metrics, outputs and attributes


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


Prediction = namedtuple("Prediction", "logits label")


class Outputs(Case):
    strategies = ("npu_dp",)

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


class Attributes(Case):
    kept = ("calls", "seen", "records", "labels", "by_stage", "last", "last_loss", "classes")
    kept += ("high", "low", "total", "weighted", "previous", "window")

    def build(self):
        self.calls = self.seen = self.high = self.low = self.total = self.weighted = 0
        self.records, self.labels, self.classes = [], [], set()
        self.by_stage = defaultdict(list)
        self.last, self.window = None, []

    def observe(self, logits, y, loss, stage):
        self.calls += 1
        self.seen += len(y)
        self.high += (logits > -0.3).sum().item()
        self.low += (logits < 0.3).sum()
        self.total += loss.detach()
        self.weighted += loss.item() * len(y)
        self.records.append({"logits": logits.detach(), "loss": loss.detach()})
        self.labels.extend(y.tolist())
        self.by_stage[stage].append(loss.item())
        self.previous, self.last, self.last_loss = self.last, logits, loss
        self.window.append(logits.detach())
        del self.window[:-3]
        self.classes.update(y.tolist())


# Batches


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    source: str = "rows"


class DictBatch(Case):
    def collate(self, x, y):
        return {"ids": tuple(map(str, y.tolist())), "inputs": {"x": x}, "scale": torch.ones(6)}

    def unpack(self, batch):
        y = torch.tensor([int(label) for label in batch["ids"]], device=self.device)
        return batch["inputs"]["x"] * batch["scale"], y

    def observe(self, logits, y, loss, stage):
        assert len(logits) == len(y)


class DataclassBatch(Case):
    def collate(self, x, y):
        return Prediction(Record(x, y), y.tolist())

    def unpack(self, batch):
        assert batch.logits.y.tolist() == batch.label
        return batch.logits.x, batch.logits.y


class RaggedBatch(Case):
    def collate(self, x, y):
        return [row.expand(3, 6).clone() for row in x], [{"label": label[None]} for label in y]

    def unpack(self, batch):
        images, targets = batch
        return torch.stack([i.mean(0) for i in images]), torch.cat([t["label"] for t in targets])


class TwoViews(Case):
    def collate(self, x, y):
        return [[x, x.flip(1)], y]

    def unpack(self, batch):
        (first, second), y = batch
        return first - second / 2, y


class Encoding(Case):
    def collate(self, x, y):
        from transformers import BatchEncoding

        return BatchEncoding({"input_values": x, "labels": y})

    def unpack(self, batch):
        return batch.input_values, batch.labels


def split_columns(batch, devices):
    x, y = batch
    return [((a, b), len(b)) for a, b in zip(x.chunk(devices, 1), y.chunk(devices), strict=True)]


class TimeFirst(Case):
    strategies = ("npu_dp",)
    strategy_options = {"split_batch": split_columns}  # noqa: RUF012

    def collate(self, x, y):
        return x.T, y

    def unpack(self, batch):
        return batch[0].T, batch[1]


class MixesTheBatchOnArrival(Case):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return (x + x.roll(1, 0)) / 2, y


# Models


class TiedFrozenUnused(Case):
    def build(self):
        self.again = nn.Linear(6, 6)
        self.again.weight = self.body[0].weight
        self.body[0].bias.requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.expert = nn.Linear(6, 6)
        self.alias = self.body

    def forward(self, x):
        hidden = self.alias(self.again(self.body(x)))
        chosen = x[:, :1] > 1
        if chosen.any():  # On some devices only.
            hidden = hidden + chosen * self.expert(hidden)
        return self.head(hidden)


class Parametrized(Case):
    def build(self):
        parametrizations.spectral_norm(self.body[0])
        parametrizations.weight_norm(self.head)
        self.body.append(prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5))


class Recurrent(Case):
    def build(self):
        self.lstm = nn.LSTM(2, 3, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = parametrizations.weight_norm(nn.GRU(6, 6), "weight_hh_l0")

    def forward(self, x):
        sequence, _ = self.lstm(x.view(-1, 3, 2))
        return self.head(self.gru(sequence.transpose(0, 1))[1][0])


class Hooks(Case):
    def build(self):
        self.features = {}
        self.body[0].register_forward_hook(lambda _, __, out: self.features.update(first=out))
        self.body.register_forward_hook(self.keep)
        self.head.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
        self.head.register_full_backward_hook(lambda _, inputs, __: (inputs[0] / 2,))
        self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        self.project = lambda hidden: self.head(hidden)

    def keep(self, module, args, output):
        self.hidden = output

    def forward(self, x):
        self.body(x)
        return self.project(self.hidden + self.features["first"])


class Checkpointed(Case):
    def forward(self, x):
        hidden = checkpoint(self.body, x, use_reentrant=False)
        if self.training:
            return checkpoint(self.head, hidden, use_reentrant=True)
        return self.head(hidden)


class CheckpointedFromOutside(Case):
    strategies = ("npu_dp_forward",)
    strategy_options = {"modules": "body"}  # noqa: RUF012

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


class BuffersAndPlainTensors(Case):
    def build(self):
        self.register_buffer("ticks", torch.zeros(()))
        self.register_buffer("table", torch.ones(1))
        self.nested = pl.LightningModule()

    def on_fit_start(self):
        self.offset = torch.linspace(0, 1, 3, device=self.device)

    def on_predict_start(self):
        self.offset = self.offset.to(self.device)

    def forward(self, x):
        self.ticks += 0.01
        self.table = torch.cat([self.table, self.table[-1:] / 2])
        one = torch.ones((), device=self.nested.device)
        return super().forward(x) * (self.table.sum() + self.ticks) / 2 + self.offset * one


class AssignsToData(Case):
    def build(self):
        self.teacher = nn.Linear(6, 3).requires_grad_(False)

    def on_train_epoch_start(self):
        self.teacher.weight.mul_(2)

    def forward(self, x):
        self.head.weight.data = self.head.weight.data.clamp(-0.2, 0.2)
        self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.head.weight.data
        return super().forward(x) - self.teacher(x)


class ChangesInMidRun(Case):
    def on_train_batch_start(self, batch, batch_idx):
        self.body.requires_grad_(batch_idx != 1)
        if self.current_epoch == batch_idx == 1:
            torch.manual_seed(1)
            self.head = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)).to(self.device)
            self.optimizers().add_param_group({"params": self.head.parameters()})


class AccumulatesAndClips(Case):
    trainer_options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}  # noqa: RUF012

    def on_after_backward(self):
        self.log("gradient", self.head.weight.grad.norm())


class SecondOrderOptimizer(Case):
    sizes = (10, 8)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.05, max_iter=2)


class LanguageModel(Case):
    """The loss comes from inside `forward`, in a ModelOutput."""

    sizes = (5, 4)

    def build(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        tokens = {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        self.model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2, **tokens, **off))

    def collate(self, x, y):
        ids = (x * 3).abs().long() % 9
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(6) > 2 * y[:, None], -100)}

    def forward(self, **inputs):
        return self.model(**inputs, output_hidden_states=True)

    def step(self, batch, stage):
        output = self(**batch)
        self.log(f"{stage}_loss", output.loss)
        self.log(f"{stage}_layers", float(len(output.hidden_states)) + 0.5)
        return output.loss

    def predict_step(self, batch, batch_idx):
        return self(**batch).logits
