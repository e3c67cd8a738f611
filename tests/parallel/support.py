import torch
from torch import nn


class Lambda(nn.Module):
    """A linear layer, and `function(self, *args)` for a forward."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 3)
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
