import pytest
import torch

from npu_strategy import fusion
from tests.fusion.graphs import kernel_of

pytestmark = pytest.mark.no_device
ROW = torch.ones(2)


@fusion.kernel(dyn_shape=True)
def scaled_product(k):
    x, scale, weight = k.load([-1, -1], fusion.float32), k.scalar(), k.load([-1], fusion.float32)
    k.store(k.mul(k.mul(x, scale), weight))
    k.store(k.greater(x, 0))


@fusion.kernel(dyn_shape=True)
def scaled_product_backward(k):
    x, scale, weight = k.load([-1, -1], fusion.float32), k.scalar(), k.load([-1], fusion.float32)
    gradient = k.mul(k.load([-1, -1], fusion.float32), scale)
    k.store(k.mul(gradient, weight))
    k.store(k.mul(gradient, x))  # autograd sums it over the rows


def test_gradients_with_scalars_broadcasting_and_an_output_that_has_none():
    function = fusion.differentiable(scaled_product, scaled_product_backward)
    x, weight = torch.randn(5, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    result, positive = function(x, 2.5, weight)
    assert not positive.requires_grad
    torch.testing.assert_close(
        torch.autograd.grad(result.sum(), (x, weight)),
        torch.autograd.grad((x * 2.5 * weight).sum(), (x, weight)),
    )


def test_the_backward_kernel_can_use_the_outputs():
    forward = kernel_of(lambda k, x: k.exp(x), ROW)
    backward = kernel_of(lambda k, x, y, gradient: k.mul(y, gradient), ROW, ROW, ROW)
    x = torch.randn(7, requires_grad=True)
    fusion.differentiable(forward, backward, with_outputs=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().exp())


def test_no_gradient_is_silently_dropped():
    forward = kernel_of(lambda k, x, mask: k.mul(x, mask), ROW, ROW)
    backward = kernel_of(lambda k, x, mask, gradient: k.mul(gradient, mask), ROW, ROW, ROW)
    masked = fusion.differentiable(forward, backward, wrt=[0])
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="input 1 requires grad"):
        masked(x, x)
    (gradient,) = torch.autograd.grad(masked(x, ROW * 3).square().sum(), x, create_graph=True)
    assert gradient.tolist() == [18, 18]
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_kernels_that_do_not_pair_are_refused():
    with pytest.raises(ValueError, match="3 inputs, 0 outputs and 1 gradients"):
        fusion.differentiable(scaled_product, scaled_product)
    with pytest.raises(ValueError, match="stores 2 gradients"):
        fusion.differentiable(scaled_product, scaled_product_backward, wrt=[0])
    with pytest.raises(ValueError, match="must name floating-point tensors"):
        fusion.differentiable(scaled_product, scaled_product_backward, wrt=[0, 1])
    with pytest.raises(TypeError, match="takes two kernels"):
        fusion.differentiable(scaled_product, torch.exp)


def test_a_gradient_penalty_is_refused_rather_than_ignored():
    function = fusion.differentiable(scaled_product, scaled_product_backward)
    x, weight = torch.randn(5, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    loss = function(x, 2.5, weight)[0].sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="scaled_product_backward: cannot differentiate twice"):
        (loss + gradient.square().sum()).backward()
