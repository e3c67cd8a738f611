import pytest
import torch
from torch.nn import functional as F

from examples import fused_transformer as example


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.no_device), "npu:1"])
def test_gradients_match_eager(device, monkeypatch):
    torch.manual_seed(0)
    model, digits = example.Reverser(), torch.randint(example.DIGITS, (5, example.LENGTH))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)

    def loss_and_gradients(on):
        loss = model.to(on).training_step(digits.to(on))
        assert loss.device == torch.device(on)
        return [x.cpu() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))]

    fused = loss_and_gradients(device)
    monkeypatch.setattr(example, "rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, example.EPS))
    monkeypatch.setattr(example, "swiglu", lambda gate, up: F.silu(gate) * up)
    torch.testing.assert_close(fused, loss_and_gradients("cpu"), rtol=1e-4, atol=1e-6)


@pytest.mark.full
@pytest.mark.one_lane
def test_it_learns_under_npu_dp(capsys):
    assert example.main([]) > 0.95
    assert "on the 'vm' executor" in capsys.readouterr().out
