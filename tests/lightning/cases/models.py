"""Models as people build them."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from tests.lightning.cases.base import Case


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
        if chosen.any():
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


class SparseGradients(Case):
    def build(self):
        self.table = nn.Embedding(20, 6, sparse=True)

    def forward(self, x):
        return super().forward(self.table((x * 5).abs().long() % 20).mean(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)
