"""What a step keeps on the module."""

from collections import Counter, defaultdict

import numpy as np
import torch

from tests.lightning.cases.base import Case


class Attributes(Case):
    kept = ("calls", "seen", "records", "labels", "by_stage", "last", "last_loss", "classes")
    kept += ("high", "low", "total", "weighted", "previous", "window", "by_copy")

    def build(self):
        self.calls = self.seen = self.high = self.low = self.total = self.weighted = 0
        self.records, self.labels, self.classes = [], [], set()
        self.by_stage = defaultdict(list)
        self.last, self.window, self.by_copy = None, [], 0

    def observe(self, logits, y, loss, stage):
        self.calls += 1
        self.seen += len(y)
        self.high += (logits > -0.3).sum().item()
        self.low += (logits < 0.3).sum()
        self.total += loss.detach()
        self.weighted += loss.item() * len(y)
        self.by_copy = self.by_copy + loss.detach() * len(y)
        self.records.append({"logits": logits.detach(), "loss": loss.detach()})
        self.labels.extend(y.tolist())
        self.by_stage[stage].append(loss.item())
        self.previous, self.last, self.last_loss = self.last, logits, loss
        self.window.append(logits.detach())
        del self.window[:-3]
        self.classes.update(y.tolist())


class GrowingAttributes(Case):
    sizes = (10, 8, 9, 6, 2, 1)  # Some have shards of three, as there are classes.
    kept = ("all_logits", "newest_first", "array", "labels", "rows", "flat", "last", "elements")

    def on_fit_start(self):
        self.all_logits = torch.empty(0, 3, device=self.device)
        self.newest_first, self.array = torch.empty(0), np.empty(0)
        self.labels, self.rows, self.flat, self.elements = [], [], [], 0

    def on_fit_end(self):
        self.all_logits = self.all_logits.cpu()

    def step(self, batch, stage):
        self.elements += batch[0].numel()
        self.flat.extend((batch[0] > 0).long().flatten().tolist())
        return super().step(batch, stage)

    def observe(self, logits, y, loss, stage):
        self.all_logits = torch.cat([self.all_logits, logits.detach()])
        self.newest_first = torch.cat([y.cpu(), self.newest_first])
        self.array = np.append(self.array, y.cpu().numpy())
        self.labels = self.labels + y.tolist()
        self.last = logits.detach().cpu().numpy()
        self.rows.extend(self.last)


class Tallies(Case):
    kept = ("by_class", "counter")

    def build(self):
        self.by_class, self.counter = [0, 0, 0], Counter()
        self.hparams.beta = 0.0

    def observe(self, logits, y, loss, stage):
        self.hparams.beta += 0.25
        self.log(f"{stage}_beta", self.hparams.beta)
        self.counter.update(f"class {label}" for label in y.tolist())
        for label in y.tolist():
            self.by_class[label] += 1


class OneSampleEach(Case):
    sizes = (4, 2, 3)
    kept = ("losses", "records", "labels")

    def build(self):
        self.losses, self.records, self.labels = [], [], []

    def observe(self, logits, y, loss, stage):
        self.losses.append(loss.item())
        self.records.append({"loss": loss.detach()})
        self.labels.extend(y.tolist())
