"""Seeded random kernels, and a judge for their results."""

import random

import torch

from npu_strategy import fusion

DTYPES = [torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.int64]
SPECIAL = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0]
SHAPES = [
    (),
    (0,),
    (1,),
    (3, 0, 2),
    (7,),
    (5, 1),
    (4, 3, 5),
    (2, 1, 2, 2, 1, 3, 2, 2, 2),
    (3, 64),
    (37, 70),
    (2, 5, 341),
    (3, 1100),
    (700, 3),
    (2, 17000),
]

# These give the same bits on every executor. With an operator that rounds differently in the last
# place, a later comparison or floor could make any difference at all, so those are tested singly.
UNARY = ["abs", "neg", "floor", "ceil", "trunc", "round", "copy", "isfinite", "logical_not"]
ARITHMETIC = ["add", "sub", "mul", "div"]
BINARY = [
    *("maximum", "minimum", "logical_and", "logical_or"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
]


def strided(rng, tensor):
    """The same values with other strides, on the same device."""
    if tensor.dim() == 0 or rng.random() < 0.4:
        return tensor
    order = list(range(tensor.dim()))
    if rng.random() < 0.5:
        rng.shuffle(order)
    sizes = [tensor.shape[axis] for axis in order]
    axis, step = rng.randrange(len(sizes)), rng.choice([1, 1, 2])
    sizes[axis] = sizes[axis] * step + 1
    window = (*[slice(None)] * axis, slice(1, None, step))
    view = tensor.new_empty(sizes)[window].permute([order.index(i) for i in range(len(order))])
    return view.copy_(tensor)


class RandomKernel:
    """`build` makes a graph for `inputs`; it can be repeated, and gives the same graph."""

    def __init__(self, seed, shapes=SHAPES, operators=12):
        self.seed, self.operators = seed, operators
        rng = random.Random(seed)
        self.dynamic = rng.random() < 0.5
        self.all_float32 = rng.random() < 0.4  # so that long chains form
        shape = rng.choice(shapes)
        generator = torch.Generator().manual_seed(seed)
        self.tensors = []
        for position in range(rng.randint(1, 4)):
            own = shape
            if position and rng.random() < 0.5:
                own = [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]]
            tensor = torch.randint(-12, 13, own, generator=generator) / 4
            dtype = torch.float32 if self.all_float32 else rng.choice(DTYPES)
            if dtype.is_floating_point and tensor.numel() and rng.random() < 0.3:
                for value in SPECIAL:
                    tensor.view(-1)[rng.randrange(tensor.numel())] = value
            self.tensors.append(tensor.to(dtype))

    def inputs(self, device="cpu"):
        rng = random.Random(self.seed)
        return [*(strided(rng, tensor.to(device)) for tensor in self.tensors), 2]

    def kernel(self, **options):
        return fusion.kernel(dyn_shape=self.dynamic, **options)(self.build)

    def build(self, k):
        rng = random.Random(self.seed)
        # Each value goes with an example, which gives the shape that a dynamic graph hides.
        pool = [
            (k.load([-1] * x.dim() if self.dynamic else x.shape, x.dtype), tuple(x.shape))
            for x in self.tensors
        ]
        scalar = k.scalar()
        for _ in range(self.operators):
            if made := self._operator(k, rng, pool, scalar):
                pool.append(made)
        for value, _ in [pool[-1], *rng.choices(pool, k=rng.randint(0, 3))]:
            k.store(value, rng.choice([None, None, torch.float32, torch.bfloat16]))

    def _operator(self, k, rng, pool, scalar):
        def pick():
            return rng.choice(pool[-2:] if rng.random() < 0.6 else pool)

        def numeric(value):
            return k.cast(value, torch.int32) if value.dtype() is torch.bool else value

        (x, shape), (y, other) = pick(), pick()
        kinds = ["arithmetic"] * (14 if self.all_float32 else 3)
        kind = rng.choice([*kinds, "unary", "binary", "select", "cast", "reduce", "reduce", "view"])
        if kind == "unary":
            return getattr(k, rng.choice(UNARY))(numeric(x)), shape
        if kind == "cast":
            dtype = rng.choice(DTYPES)
            if dtype in (torch.int32, torch.int64):  # out of range, the result is unspecified
                x = k.select(k.less(k.abs(k.cast(x, torch.float32)), 1e9), x, 0)
            return k.cast(x, dtype), shape
        if kind == "reduce":
            return _reduce(k, rng, x, shape)
        if kind == "view":
            return _view(k, rng, x, shape)
        if rng.random() < 0.3:
            y, other = rng.choice([scalar, 3, -0.5, 0.1]), ()
        try:
            result = tuple(torch.broadcast_shapes(shape, other))
        except RuntimeError:
            return None
        if torch.Size(result).numel() > 100_000:
            return None
        a, b = rng.sample([numeric(x), y], 2)
        if kind == "select":
            return k.select(k.greater(a, b), a, k.add(b, a)), result
        if kind == "arithmetic" and (name := rng.choice(ARITHMETIC)) != "div":
            return getattr(k, name)(a, b), result
        if kind == "arithmetic":
            # maximum(0, -0) may be either, and dividing by it would show which.
            return k.div(a, k.add(b, 0.0)), result
        return getattr(k, rng.choice(BINARY))(a, b), result


def _reduce(k, rng, x, shape):
    rank = len(shape)
    dims = (
        [rank - 1] if rank and rng.random() < 0.5 else rng.sample(range(rank), rng.randint(0, rank))
    )
    reduced, keep = dims or range(rank), rng.random() < 0.7
    name = rng.choice(["sum", "mean"] if 0 in shape else ["sum", "mean", "max", "min"])
    if name in ("sum", "mean") and (name == "mean" or x.dtype().is_floating_point):
        # Small whole numbers add up exactly in any order.
        x = k.cast(x, torch.float32)
        x = k.select(k.isfinite(x), k.round(k.minimum(k.maximum(x, -8), 8)), x)
    result = [1 if axis in reduced else size for axis, size in enumerate(shape)]
    kept = [size for axis, size in enumerate(shape) if axis not in reduced]
    return getattr(k, name)(x, dims, keep), tuple(result if keep else kept)


def _view(k, rng, x, shape):
    kind = rng.choice(["broadcast", "reshape", "permute", "slice", "concat"])
    if kind == "broadcast" or not shape:
        return k.broadcast(x, [2, *shape]), (2, *shape)
    if kind == "reshape":
        return k.reshape(x, shape[::-1]), shape[::-1]
    if kind == "permute":
        order = rng.sample(range(len(shape)), len(shape))
        return k.permute(x, order), tuple(shape[axis] for axis in order)
    if kind == "slice":
        begin = shape[-1] // 3
        return k.slice_dim(x, -1, begin, 10**6), (*shape[:-1], shape[-1] - begin)
    return k.concat([x, x], 0), (2 * shape[0], *shape[1:])


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_same(actual, expected, context="", **tolerances):
    torch.testing.assert_close(
        [x.cpu() for x in as_tuple(actual)],
        [x.cpu() for x in as_tuple(expected)],
        **(tolerances or {"rtol": 0, "atol": 0}),
        equal_nan=True,
        msg=lambda message: f"{message}\n{context}",
    )


def kernel_of(function, *examples, **options):
    """A dynamic kernel that stores `function(k, *values)`."""

    def builder(k):
        values = [k.load([-1] * x.dim(), x.dtype) for x in examples]
        for result in as_tuple(function(k, *values)):
            k.store(result)

    return fusion.kernel(dyn_shape=True, **options)(builder)


def run(function, *inputs, **options):
    return kernel_of(function, *inputs, **options)(*inputs)


def check_random_kernel(seed, device, **options):
    case = RandomKernel(seed, **options)
    fused = case.kernel()
    inputs = case.inputs(device)
    context = f"seed {seed}\n{fused._graph}\n{fused.explain(*inputs)}"
    assert fused.executor(device) == "vm"
    expected = as_tuple(fused.using("torch")(*case.inputs()))

    results = as_tuple(fused(*inputs))
    assert all(x.device == torch.device(device) and x.is_contiguous() for x in results)
    assert_same(results, expected, context)

    rng = random.Random(seed)
    outputs = tuple(strided(rng, torch.ones_like(x)) for x in results)
    assert fused.run(*inputs, *outputs) is None
    assert_same(outputs, expected, context)
    assert_same(tuple(inputs[:-1]), tuple(case.tensors), "an input changed")
