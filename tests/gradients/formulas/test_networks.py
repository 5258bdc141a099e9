"""Normalisation, losses and distances match eager to second order."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions

import autodiff
from tests.gradients.formulas.compare import assert_like_eager, leaf, normal

NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.transpose(1, 2), (4,), w, b),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "rms": lambda x, w, b: F.rms_norm(x.transpose(1, 2), (4,), w) + b,
}
PAIRED = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": lambda x, y: F.huber_loss(x, y, delta=0.5),
    "smooth l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.5),
    "bce": F.binary_cross_entropy,
    "bce logits": F.binary_cross_entropy_with_logits,
    "kl": lambda x, y: F.kl_div(x, y, reduction="batchmean"),
    "soft labels": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    "gaussian": lambda x, y: F.gaussian_nll_loss(x, y, x * y, eps=0.1),
    "cosine": F.cosine_similarity,
    "pairwise": F.pairwise_distance,
    "normalize": lambda x, y: F.normalize(x - y),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name):
    assert_like_eager(NORMS[name], normal(3, 4, 5), normal(4), normal(4))


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics(norm):
    def step(x, mean, variance):
        return norm(x, mean, variance, None, None, True, 0.3)

    x = torch.randn(3, 4, 5)
    ours, theirs = ([torch.zeros(4), torch.ones(4)] for _ in range(2))
    torch.testing.assert_close(autodiff.jit(step, strict=True)(x, *ours), step(x, *theirs))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", PAIRED)
def test_paired(name):
    assert_like_eager(PAIRED[name], leaf(torch.rand(3, 4)), leaf(torch.rand(3, 4)))


@pytest.mark.parametrize("name", [*PAIRED, "cdist"])
def test_paired_at_ties_and_bounds(name):
    x = leaf([[0, 0, 0], [1, 0.5, 0.25], [0.5, 1, 0]])
    y = leaf([[0, 0, 0], [1, 0, 0.25], [1, 0.25, 1]])
    assert_like_eager(PAIRED.get(name, torch.cdist), x, y, order=1)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(reduction, smoothing):
    def loss(scores, labels, weight):
        options = {"ignore_index": 1, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(scores, labels, weight, **options)

    assert_like_eager(loss, normal(4, 5, 3), torch.randint(5, (4, 3)), torch.rand(5).double())


@pytest.mark.parametrize("labels", [[0, 2], [1, -100], [-100, -100]], ids=str)
def test_cross_entropy_with_masked_classes(labels):
    scores = leaf([[1, -math.inf, 3], [1000, 0, 999]])
    assert_like_eager(F.cross_entropy, scores, torch.tensor(labels), order=1)


def test_a_label_out_of_range_raises():
    compiled = autodiff.jit(lambda x, labels: F.cross_entropy(x, labels), strict=True)
    with pytest.raises(IndexError):
        compiled(normal(2, 3), torch.tensor([0, 3]))


DISTRIBUTIONS = {
    **{
        name: lambda a, b, x, name=name: getattr(distributions, name)(a, b).log_prob(x)
        for name in "Normal LogNormal Laplace Cauchy Gamma Beta Gumbel Weibull StudentT".split()
    },
    "Bernoulli": lambda a, b, x: distributions.Bernoulli(logits=a - b).log_prob(x.round()),
    "Poisson": lambda a, b, x: distributions.Poisson(a).log_prob((x * 5).floor()),
    "Categorical": lambda a, b, x: distributions.Categorical(logits=a).entropy(),
    "Dirichlet": lambda a, b, x: distributions.Dirichlet(a).entropy(),
    "icdf": lambda a, b, x: distributions.Normal(a, b).icdf(x),
    "kl": lambda a, b, x: distributions.kl_divergence(
        distributions.Normal(a, b), distributions.Normal(x, a)
    ),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(name):
    a, b = (leaf(torch.rand(3, 4) + 0.5) for _ in range(2))
    assert_like_eager(DISTRIBUTIONS[name], a, b, torch.rand(3, 4).double())
