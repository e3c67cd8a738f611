"""Steps in which one sample's result depends on the others."""

import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_average_precision

from tests.lightning.cases.base import Case


class Several(Case):
    sizes = (10, 8, 5)


class MaskDividedFirst(Several):
    def criterion(self, logits, y):
        mask = (y > 0).float()
        return (F.cross_entropy(logits, y, reduction="none") * mask / mask.sum()).sum()


class SummedEvidenceBound(Several):
    def criterion(self, logits, y):
        error = F.binary_cross_entropy(logits.sigmoid(), F.one_hot(y, 3).float(), reduction="sum")
        return error - 0.5 * torch.sum(1 + logits - logits.exp())


class Dice(Several):
    def criterion(self, logits, y):
        p, t = logits.softmax(1), F.one_hot(y, 3)
        return 1 - (2 * (p * t).sum(0) / (p + t).sum(0)).mean()


class HardestHalf(Several):
    def criterion(self, logits, y):
        return F.cross_entropy(logits, y, reduction="none").topk(len(y) // 2).values.mean()


class TwoViewsContrasted(Several):
    def training_step(self, batch, batch_idx):
        z = F.normalize(self(torch.cat([batch[0], batch[0].flip(1)])), dim=1)
        first, second = z.chunk(2)
        similarity = F.cosine_similarity(first[:, None], second[None], dim=-1)
        return similarity.logsumexp(1).mean() - similarity.diagonal().mean()


class Decorrelated(Several):
    def criterion(self, logits, y):
        z = (logits - logits.mean(0)) / (logits.std(0) + 0.1)
        return (z.T @ z / len(z)).triu(1).square().sum()


class Ranked(Several):
    def criterion(self, logits, y):
        risk = logits[:, 0][(y + torch.arange(len(y)).to(y) / 100).argsort()]
        return (risk.logcumsumexp(0) - risk).mean() - F.logsigmoid(risk[:4:2] - risk[1:4:2]).mean()


class Normalised(Several):
    def build(self):
        self.body.append(nn.BatchNorm1d(6))


class RoutedExperts(Several):
    def build(self):
        self.experts = nn.ModuleList(nn.Linear(6, 3) for _ in range(4))

    def forward(self, x):
        hidden = self.body(x)
        gates = self.head(hidden).softmax(1)
        output = torch.zeros_like(gates)
        for index, expert in enumerate(self.experts):
            if (chosen := gates.argmax(1) == index).any():
                output[chosen] = expert(hidden[chosen])
        return output * gates.mean(0)


class InitialisedFromData(Several):
    def build(self):
        self.shift = nn.Parameter(torch.zeros(6))
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("queue", torch.zeros(12, 3))

    def forward(self, x):
        hidden = self.body(x)
        if self.global_step == 0:
            self.shift.data.copy_(-hidden.mean(0))
        logits = self.head(hidden + self.shift) - self.centre + self.queue.mean(0)
        self.centre = 0.9 * self.centre + 0.1 * logits.detach().mean(0)
        self.queue = torch.cat([logits.detach(), self.queue])[:12]
        return logits


class Graph:
    def __init__(self, nodes, edges, labels):
        self.nodes, self.edges, self.labels = nodes, edges, labels

    def to(self, device):
        return Graph(*(tensor.to(device) for tensor in vars(self).values()))


class MessagePassing(Several):
    def collate(self, x, y):
        nodes = torch.arange(len(y))
        return Graph(x, torch.stack([nodes, nodes * 3 % len(y)]), y)

    def unpack(self, batch):
        self.edges = batch.edges
        return batch.nodes, batch.labels

    def forward(self, x):
        hidden, (sources, targets) = self.body(x), self.edges
        return self.head(torch.zeros_like(hidden).index_add_(0, targets, hidden[sources]))


class PackedSequences(Several):
    def build(self):
        self.gru = nn.GRU(2, 6, batch_first=True)

    def forward(self, x):
        lengths = torch.arange(len(x)) % 3 + 1
        steps = self.body(x).view(-1, 3, 2)
        packed = nn.utils.rnn.pack_padded_sequence(steps, lengths, True, enforce_sorted=False)
        return self.head(self.gru(packed)[1][0])


class StatisticsInLogs(Several):
    def observe(self, logits, y, loss, stage):
        self.log(f"{stage}_median", logits.median())
        self.log(f"{stage}_precision", multiclass_average_precision(logits.detach(), y, 3))


class StepsItsScheduler(Several):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return optimizer

    def training_step(self, batch, batch_idx):
        if batch_idx:
            self.schedule.step()
        self.body.requires_grad_(batch_idx != 1)
        return self.step(batch, "train")
