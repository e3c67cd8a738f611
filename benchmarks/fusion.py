"""Fused kernels on CPU tensors, beside the same operators in eager torch and under Inductor.

Where torch has a kernel of its own for a case, that is a third peer.
"""

import itertools
import statistics

import torch
import torch.nn.functional as F

from benchmarks.harness import Figure, race, seconds
from npu_strategy import fusion

ROWS, COLUMNS = 4096, 1024
TARGETS = {"eager": 2, "Inductor": 0.8}
EPS, BETA1, BETA2, DECAY = 1e-6, 0.9, 0.999, 0.01


def matrices(k, count):
    return [k.load([-1, -1], fusion.float32) for _ in range(count)]


def swiglu(gate, up):
    return gate * torch.sigmoid(gate) * up


def build_swiglu(k):
    gate, up = matrices(k, 2)
    k.store(k.mul(k.mul(gate, k.sigmoid(gate)), up))


def add_rms_norm(x, residual, weight):
    h = x + residual
    return h * torch.rsqrt((h * h).mean(-1, keepdim=True) + EPS) * weight


def build_add_rms_norm(k):
    h = k.add(*matrices(k, 2))
    scale = k.rsqrt(k.add(k.mean(k.mul(h, h), [-1], True), EPS))
    k.store(k.mul(k.mul(h, scale), k.load([-1], fusion.float32)))


def softmax(x):
    e = torch.exp(x - x.amax(-1, keepdim=True))
    return e / e.sum(-1, keepdim=True)


def build_softmax(k):
    (x,) = matrices(k, 1)
    e = k.exp(k.sub(x, k.max(x, [-1], True)))
    k.store(k.div(e, k.sum(e, [-1], True)))


def adamw(p, g, m, v, lr, correction1, correction2):
    m = m * BETA1 + g * (1 - BETA1)
    v = v * BETA2 + g * g * (1 - BETA2)
    update = m * correction1 / (torch.sqrt(v * correction2) + EPS) + p * DECAY
    return p - update * lr, m, v


def build_adamw(k):
    p, g, m, v = matrices(k, 4)
    lr, correction1, correction2 = (k.scalar(fusion.float32) for _ in range(3))
    m = k.add(k.mul(m, BETA1), k.mul(g, 1 - BETA1))
    v = k.add(k.mul(v, BETA2), k.mul(k.mul(g, g), 1 - BETA2))
    step = k.div(k.mul(m, correction1), k.add(k.sqrt(k.mul(v, correction2)), EPS))
    for result in (k.sub(p, k.mul(k.add(step, k.mul(p, DECAY)), lr)), m, v):
        k.store(result)


# The eager function, the builder, and the inputs for a shape.
CASES = {
    "SwiGLU": (swiglu, build_swiglu, lambda *s: [torch.randn(s), torch.randn(s)]),
    "residual + RMSNorm": (
        add_rms_norm,
        build_add_rms_norm,
        lambda *s: [torch.randn(s), torch.randn(s), torch.randn(s[1])],
    ),
    "softmax": (softmax, build_softmax, lambda *s: [torch.randn(s)]),
    "AdamW": (
        adamw,
        build_adamw,
        lambda *s: [*(torch.randn(s) for _ in range(3)), torch.rand(s), 1e-3, 1.5, 20.0],
    ),
}
LIBRARY = {
    "SwiGLU": lambda gate, up: F.silu(gate) * up,
    "residual + RMSNorm": lambda x, residual, weight: F.rms_norm(
        x + residual, [COLUMNS], weight, EPS
    ),
    "softmax": lambda x: x.softmax(-1),
}


def build(builder):
    return fusion.kernel(dyn_shape=True)(builder)


def throughput(name, eager, builder, make_inputs):
    inputs = make_inputs(ROWS, COLUMNS)
    fused, compiled = build(builder), torch.compile(eager, dynamic=False)
    torch.testing.assert_close(fused(*inputs), eager(*inputs))
    torch.testing.assert_close(compiled(*inputs), eager(*inputs))
    contenders = {
        "eager": lambda: eager(*inputs),
        "Inductor": lambda: compiled(*inputs),
        "fused": lambda: fused(*inputs),
    }
    if library := LIBRARY.get(name):
        torch.testing.assert_close(library(*inputs), eager(*inputs))
        contenders["torch's own function"] = lambda: library(*inputs)
    times = race(contenders, rounds=80)
    fused_time = times.pop("fused")
    for peer, time in times.items():
        yield Figure(f"{name}, on the CPU", peer, fused_time, time, TARGETS.get(peer))


def latency(builder, make_inputs):
    """Whole calls on tiny tensors, so each figure also holds the checks and the allocation."""
    small = make_inputs(2, 8)
    built = [seconds(lambda: build(builder)(*small)) for _ in range(50)]
    fused = build(builder)
    fused(*small)
    shapes = itertools.product(range(2, 12), range(20, 40))
    fresh = [seconds(fused, *inputs) for inputs in [make_inputs(*shape) for shape in shapes]]
    return statistics.median(built), statistics.median(fresh)


def measure():
    torch.manual_seed(0)
    for name, case in CASES.items():
        yield from throughput(name, *case)
    built, fresh = zip(*(latency(*case[1:]) for case in CASES.values()), strict=True)
    yield Figure("build and first call, slowest kernel", "the budget", max(built), 5e-3, 1)
    yield Figure("call with a new shape, slowest kernel", "the budget", max(fresh), 1e-4, 1)
