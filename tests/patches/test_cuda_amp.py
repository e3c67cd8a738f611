"""Mixed precision that was written for CUDA acts on the NPU."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy

from npu_strategy._patches import cuda_amp
from tests.lightning.support import classifier, loader, make_trainer
from tests.support.ranks import launch
from tests.support.versions import torchscript

pytestmark = [
    pytest.mark.skipif(not cuda_amp.is_in_force(), reason="this machine has a CUDA device"),
    pytest.mark.filterwarnings("ignore:`torch.cuda.amp:FutureWarning"),
]


def product():
    """Its elements are 160,000, which overflows in float16."""
    x = torch.full((2, 16), 100.0, device="npu:0")
    return x @ x.T


@pytest.mark.parametrize(
    ("context", "dtype"),
    [
        (lambda: torch.autocast("cuda"), torch.float16),
        (lambda: torch.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.autocast("cuda:0", torch.bfloat16), torch.bfloat16),
        (lambda: torch.cuda.amp.autocast(), torch.float16),
        (lambda: torch.autocast("cpu"), torch.float32),
    ],
)
def test_autocast_for_cuda_casts_on_the_npu(context, dtype):
    with context():
        assert product().dtype == dtype
    assert product().dtype == torch.float32


@pytest.mark.parametrize("outer", ["npu", "cuda"])
@pytest.mark.parametrize(
    "island",
    [
        lambda: torch.autocast("cuda", enabled=False),
        lambda: torch.cuda.amp.autocast(enabled=False),
        lambda: torch.autocast("cuda", torch.float32),
    ],
)
def test_an_island_stays_float32(outer, island):
    with torch.autocast(outer, torch.float16):
        with island():
            inside = product()
        assert product().dtype == torch.float16
    assert (inside.dtype, inside[0, 0].item()) == (torch.float32, 160_000)


def test_code_that_saves_cudas_settings_and_restores_them_keeps_the_npus():
    with torch.autocast("npu", torch.bfloat16):
        saved = {"enabled": torch.is_autocast_enabled(), "dtype": torch.get_autocast_dtype("cuda")}
    assert not torch.is_autocast_enabled()
    with torch.autocast("cuda", **saved):
        assert product().dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("cast_inputs", "expected"), [(torch.float32, torch.float32), (None, torch.float16)]
)
def test_a_custom_function_gets_its_dtype_in_both_passes(cast_inputs, expected):
    seen = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=cast_inputs)
        def forward(ctx, x):
            seen.extend([x.dtype, (x @ x).dtype])
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            seen.append(product().dtype)
            return gradient

    x = torch.ones(2, 2, dtype=torch.float16, device="npu:0", requires_grad=True)
    with torch.autocast("npu", torch.float16):
        y = Square.apply(x)
    y.sum().backward()
    assert seen == [expected] * 3


@pytest.mark.parametrize("breaks_the_graph", [False, True])
def test_a_custom_functions_island_holds_when_it_is_compiled(breaks_the_graph):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            if breaks_the_graph:
                torch._dynamo.graph_break()
            return x @ x

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    x = torch.full((4, 4), 200.0, dtype=torch.float16, device="npu:0", requires_grad=True)
    compiled = torch.compile(
        lambda x: Square.apply(x), backend="aot_eager", fullgraph=not breaks_the_graph
    )
    with torch.autocast("npu", torch.float16):
        assert compiled(x)[0, 0].item() == 160_000
        assert product().dtype == torch.float16


def test_torchscript_still_compiles_what_is_patched():
    def double(x):
        with torch.autocast("cpu", enabled=False):
            return x * 2

    def statistics(x):
        return torch.batch_norm_stats(x, 1e-5)

    assert torchscript().script(double)(torch.ones(1)).item() == 2
    assert torchscript().script(statistics)(torch.ones(2, 1, device="npu:0"))[0].item() == 1


class OwnScaler(torch.cuda.amp.GradScaler):
    def scale(self, outputs):
        self.has_scaled = True
        return super().scale(outputs)


def gradient_under(scaler):
    """The gradient is 1e-8, which underflows in float16 unless it is scaled."""
    layer = torch.nn.Linear(4, 1).to("npu:0")
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with torch.autocast("cuda"):
        output = layer(torch.ones(2, 4, device="npu:0"))
    assert output.dtype == torch.float16
    scaler.scale(output.float().mean() * 1e-8).backward()
    scaler.step(optimizer)
    scaler.update()
    return layer.weight.grad[0, 0].item()


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, torch.cuda.amp.GradScaler, OwnScaler])
def test_a_cuda_scaler_scales(kind):
    scaler = kind(init_scale=2.0**15)
    assert gradient_under(scaler) == pytest.approx(1e-8, rel=1e-2)
    assert isinstance(scaler, kind)
    assert scaler.get_scale() == 2.0**15
    assert getattr(scaler, "has_scaled", False) == (kind is OwnScaler)
    assert gradient_under(kind(enabled=False)) == 0


def test_what_was_made_before_the_job_asked_for_npus_acts_too(monkeypatch):
    with monkeypatch.context() as before, pytest.warns(UserWarning, match="Disabling"):  # noqa: PT031
        before.setattr(cuda_amp, "_is_in_force", False)
        decorated = torch.autocast("cuda", torch.bfloat16)(product)
        scaler = torch.amp.GradScaler("cuda", 2.0**15)
        assert (decorated().dtype, scaler.is_enabled()) == (torch.float32, False)
    cuda_amp.install()
    assert decorated().dtype == torch.bfloat16
    assert gradient_under(scaler) == pytest.approx(1e-8, rel=1e-2)


def use_cuda_autocast_alone():
    with torch.autocast("cuda", torch.bfloat16), torch.autocast("cuda", enabled=False):
        torch.amp.GradScaler()
    return torch.npu.is_initialized()


@pytest.mark.full
def test_none_of_this_starts_the_device():
    assert launch(use_cuda_autocast_alone, hosts=0) == [False]


class OwnAccelerator(pl.accelerators.Accelerator):
    """As projects have written it that came to Ascend before this package."""

    setup_device = staticmethod(lambda device: torch.npu.set_device(device))
    teardown = staticmethod(lambda: None)
    parse_devices = staticmethod(lambda count: count)
    get_parallel_devices = staticmethod(lambda count: [torch.device("npu", 0)])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "own")


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
@pytest.mark.parametrize("stock_part", ["accelerator", "plug-in"])
def test_lightnings_own_mixed_precision_computes_in_its_dtype(stock_part, precision, dtype):
    if stock_part == "accelerator":
        options = {"accelerator": OwnAccelerator(), "strategy": SingleDeviceStrategy("npu:0")}
        options["precision"] = precision
    else:
        options = {"plugins": pl.plugins.MixedPrecision(precision, "cuda")}
    seen, trainer = set(), make_trainer(pl, devices=1, **options)
    trainer.fit(classifier(pl, seen=lambda x: seen.add((x.device.type, x.dtype))), loader())
    assert seen == {("npu", dtype)}
    assert precision == "bf16-mixed" or trainer.precision_plugin.scaler.get_scale() > 1
