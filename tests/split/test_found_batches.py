"""Programs whose batch never meets a parameter as such: generated weights, `torch.func`, and cuts by hand."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, followers_on, leading, replaying, splitting
from torch import func, nn

import abreast
from abreast._fit.budget import Fit
from abreast._fit.fitter import Fitter
from abreast._split.tensor import is_split

pytestmark = pytest.mark.usefixtures("float64")
PROGRAMS = {}


def program(build):
    """`build` returns a module, and a function that gives its loss on a new batch."""
    PROGRAMS[build.__name__] = build
    return build


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


class Generated(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.maker, self.multiply = nn.Linear(1, 2 * 4 * 16 * 3), multiply

    def forward(self, time, x):
        up, down = self.maker(time).view(2, 4, 16, 3)
        return self.multiply(self.multiply(x.expand(4, -1, -1), up).tanh(), down.mT).mean(0)


def generated(multiply):
    model = Generated(multiply)
    return model, lambda: model(torch.rand(1, 1), torch.randn(701, 16)).square().mean()


@program
def generated_weights():
    return generated(torch.matmul)


@program
def generated_weights_in_baddbmm():
    return generated(lambda x, weight: torch.baddbmm(weight[:, :1], x, weight))


@program
def generated_weights_in_einsum():
    return generated(lambda x, weight: torch.einsum("gko,gbk->gbo", weight, x))


@program
def generated_weights_from_the_left():
    return generated(lambda x, weight: (weight.mT @ x.mT).mT)


@program
def steps_of_an_ode_with_a_divergence():
    model = Generated(torch.matmul)

    def loss():
        z, density = torch.randn(701, 16, requires_grad=True), 0
        for time in torch.rand(2, 1, 1):
            density = density - torch.autograd.grad((slope := model(time, z))[:, 0].sum(), z, create_graph=True)[0]
            z = z + 0.1 * slope
        return (z.square() + density).mean()

    return model, loss


def modulated(convolve, is_constant, has_penalty=False):
    model = nn.ParameterDict({"kernel": torch.randn(4, 4, 3, 3), "start": torch.randn(1, 4, 8, 8)})
    model["styles"] = nn.Linear(8, 4)

    def loss():
        styles = model["styles"](noise := torch.randn(5, 8, requires_grad=True))
        x = model["start"].repeat(5, 1, 1, 1) if is_constant else styles[..., None, None] * model["start"]
        kernels = (model["kernel"] * styles[:, None, :, None, None]).flatten(0, 1)
        for bias in (None, styles.flatten()):
            x = convolve(x.reshape(1, 20, 8, 8), kernels, bias, padding=1, groups=5).view(5, 4, 8, 8).tanh()
        if has_penalty:
            return torch.autograd.grad(x.sum(), noise, create_graph=True)[0].square().mean()
        return x.square().mean()

    return model, loss


@program
def kernels_for_each_example():
    return modulated(F.conv2d, is_constant=False)


@program
def transposed_kernels_for_each_example():
    return modulated(F.conv_transpose2d, is_constant=False)


@program
def kernels_for_each_example_on_a_constant():
    return modulated(F.conv2d, is_constant=True)


@program
def through_jvp():
    model = mlp()

    def loss():
        y, slope = func.jvp(model, (torch.randn(17, 64),), (torch.randn(17, 64),))
        return (y - slope).square().mean()

    return model, loss


@program
def through_vmap():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(0), nn.Linear(24, 3))
    return model, lambda: func.vmap(model)(torch.randn(7, 2, 8)).square().mean()


@program
def through_a_gradient_for_each_example():
    model = mlp()
    return model, lambda: func.vmap(func.grad(lambda x: model(x).sum()))(torch.randn(7, 64)).square().mean()


@program
def clipped_gradients_of_each_example():
    model = nn.Sequential(nn.Conv1d(4, 16, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(256, 64))

    def loss():
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        of_one = func.grad(lambda weights, x: func.functional_call(model, weights, x[None]).square().mean())
        each = func.vmap(of_one, (None, 0))(weights, torch.randn(9, 4, 16))
        return sum((each[name].clamp(-0.01, 0.01).mean(0) * weight).sum() for name, weight in model.named_parameters())

    return model, loss


@program
def cut_by_hand_within_forward():
    class Nearest(nn.Linear):
        def forward(self, points):
            return super().forward(abreast.split(points) @ torch.ones(4, 4))

    model = Nearest(4, 4)
    return model, lambda: model(torch.randn(7, 4)).square().mean()


def trained(name, steps=4):
    """Also returns the report of the last step."""
    torch.manual_seed(0)
    model, loss = PROGRAMS[name]()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        before = abreast.explain()
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model.state_dict(), abreast.explain(since=before)


@pytest.mark.parametrize("session", [lambda: splitting(3), leading], ids=["parts", "followers"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_split_and_exact_and_gathers_nothing(name, session):
    expected, _ = trained(name)
    with session():
        actual, report = trained(name)
    assert_same(actual, expected)
    assert report.split_share > 0.95 and not report.gathers, report


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_so_it_is_when_replayed_or_fitted_or_on_virtual_cards(name, own_objects_only):
    expected, _ = trained(name)
    with replaying():
        replayed, report = trained(name)
    with leading(), Fitter(Fit(4 << 20)).active():
        fitted, _ = trained(name)
    assert_same((replayed, fitted), (expected, expected))
    assert report.split_share > 0.95
    with followers_on("cuda", cards=2) as devices:
        expected, _ = trained(name)
        with leading(devices=devices):
            actual, report = trained(name)
        assert_same(actual, expected)
    assert report.split_share > 0.95


def test_a_second_derivative_through_kernels_for_each_example_is_exact():
    def gradients():
        torch.manual_seed(0)
        model, loss = modulated(F.conv2d, is_constant=False, has_penalty=True)
        return torch.autograd.grad(loss(), list(model.parameters()))

    expected = gradients()
    with leading():
        assert_same(gradients(), expected)
        assert abreast.explain().split_share > 0.8  # torch finds the kernels' own gradient one group at a time


def test_generated_weights_are_split_in_inference_too():
    _, loss = generated_weights()
    with torch.no_grad(), splitting():
        loss()
        assert abreast.explain().split_share > 0.95


def test_a_large_product_outside_any_model_stays_ordinary():
    class FilterBank(nn.Module):
        def forward(self, spectrum):
            return spectrum @ torch.randn(64, 64)

    with splitting():
        assert type(FilterBank()(torch.randn(512, 64)) @ torch.randn(64, 64)) is torch.Tensor


@pytest.mark.parametrize("trains", [True, False])
def test_a_product_that_makes_a_weight_stops_being_cut(trains):
    class Factored(nn.Module):
        def __init__(self):
            super().__init__()
            self.factors = nn.Parameter(torch.randn(2, 64, 64))

        def forward(self, x):
            return F.linear(x, self.factors[0].sin() @ self.factors[1].cos())

    model, gathers = Factored(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with splitting(), torch.set_grad_enabled(trains):
        for _ in range(2):
            before = abreast.explain()
            y = model(torch.randn(512, 64))
            assert is_split(y)
            if trains:
                y.sum().backward()
                optimizer.step()
            gathers.append(len(abreast.explain(since=before).gathers))
    assert gathers[0] and not gathers[1]


@pytest.mark.parametrize(
    "transform", [func.jacrev, func.jacfwd, func.functionalize, lambda f: func.hessian(lambda x: f(x).sum())]
)
def test_other_transforms_give_one_devices_answer(transform):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(4, 3)
    with leading():
        actual = transform(model)(x)
        assert abreast.explain().split_share > 0.5
        assert_same(actual, abreast.lead_only(transform(model))(x))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_split_divides_a_tensor_that_meets_no_weight_and_gradients_flow(dim):
    x, centres = torch.randn(7, 6, 5, requires_grad=True), torch.randn(5, 3)

    def gradient():
        (nearest := (abreast.split(x, dim) @ centres).square()).sum().backward()
        return nearest, x.grad.clone(), x.grad.zero_()

    expected = gradient()
    with leading():
        assert abreast.split(x, dim).split_layout.axis == dim % 3
        assert_same(gradient(), expected)
        assert abreast.explain().split_share > 0.4


def test_split_moves_the_cut_of_a_split_tensor_with_no_gather():
    layer, x = nn.Linear(4, 6), torch.randn(5, 4)
    with leading():
        y = layer(x)
        assert abreast.split(y) is y
        sums = abreast.split(y, 1).cumsum(0)
        assert sums.split_layout.axis == 1 and not abreast.explain().gathers
        assert_same(sums, abreast.lead_only(layer)(x).cumsum(0))


def test_split_keeps_a_subclass_and_its_attributes():
    class Scan(torch.Tensor):
        pass

    scan = torch.randn(4, 3).as_subclass(Scan)
    scan.spacing = 2
    with splitting():
        rows = abreast.split(scan)
        assert is_split(rows) and isinstance(rows, Scan) and rows.spacing == 2


def test_split_returns_its_argument_where_nothing_can_be_split():
    x, sparse = torch.randn(4, 1), torch.eye(4).to_sparse()
    assert abreast.split(x) is x
    with splitting():
        assert abreast.split(x, 1) is x and abreast.split(sparse) is sparse and abreast.lead_only(abreast.split)(x) is x
    with pytest.raises(IndexError):
        abreast.split(x, 2)
    with pytest.raises(TypeError, match="takes a tensor"):
        abreast.split([x])


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("samples", "replacement"), [(1, False), (3, False), (3, True)])
def test_sampling_draws_one_devices_tokens_and_gathers_no_logits(kind, samples, replacement):
    def tokens():
        torch.manual_seed(0)
        head = nn.Linear(4, 50)
        drawn = [head(torch.randn(rows, 4)).softmax(1).multinomial(samples, replacement) for rows in (5, 5, 2)]
        return drawn, torch.rand(2)

    with followers_on(kind, cards=2) as devices:
        expected = tokens()
        with leading(devices=devices):
            actual = tokens()
            assert all(map(is_split, actual[0])) and not abreast.explain().gathers
            assert_same(actual, expected)


def test_sampling_refuses_a_followers_bad_row():
    with leading(), pytest.raises(RuntimeError, match="invalid multinomial distribution"):
        abreast.split(torch.tensor([[1.0, 1], [1, 1], [1, 1], [0, 0]])).multinomial(1).tolist()
