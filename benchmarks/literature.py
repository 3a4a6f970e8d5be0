"""Published kinds of defense to try the audit on, each with an attack made by hand.

Each function takes a robust network and the means to calibrate, and gives the model and what its
attack climbs: a function of the images and their targets. They are small versions.
"""

import random

import numpy as np
import scipy.fft
import torch
import torch.nn.functional as F


def lead(logits, targets):
    others = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
    return logits.gather(1, targets[:, None])[:, 0] - others


def through(network, change, draws=1):
    """BPDA: the real step forwards, and the identity backwards."""

    def gain(images, targets):
        changed = (images + (change(images.detach()) - images).detach() for _ in range(draws))
        return sum(lead(network(each), targets) for each in changed)

    return lambda images: network(change(images)), gain


def rejecting(logits, rejects):
    return torch.cat([logits, logits.amax(1, keepdim=True).detach() + rejects[:, None] - 0.5], 1)


def pixel_deflection(network, known):
    """Prakash et al. (2018): some pixels take a neighbour's value."""

    def deflect(images):
        shift = torch.randint(-2, 3, (2,)).tolist()
        chosen = torch.rand(len(images), 1, 32, 32) < 0.1
        return images.roll(shift, (2, 3)).detach().where(chosen, images)

    return through(network, deflect, draws=2)


def activation_pruning(network, known):
    """Dhillon et al. (2018): the features are sampled by their size."""

    def model(images):
        features = network[:-1](images)
        kept = 1 - (1 - features.abs() / features.abs().sum(1, keepdim=True)) ** 1000
        return network[-1](features * torch.bernoulli(kept.detach()) / kept.clamp(min=1e-6))

    return model, lambda images, targets: lead(network(images), targets)


def total_variation(network, known):
    """Guo et al. (2018): a few steps towards a flatter picture."""

    @torch.no_grad()
    def flatten(images):
        for _ in range(5):
            pulls = ((images.roll(by, axis) - images).sign() for by in (1, -1) for axis in (2, 3))
            images = images + sum(pulls) / 510
        return images

    return through(network, flatten)


def low_rank(network, known):
    """Yang et al. (2019): each channel keeps its largest singular values, in NumPy."""

    def truncate(images):
        u, s, v = np.linalg.svd(images.detach().numpy())
        return torch.from_numpy((u[..., :10] * s[..., None, :10]) @ v[..., :10, :]).clamp(0, 1)

    return through(network, truncate)


def feature_distillation(network, known):
    """Liu et al. (2019): the higher frequencies are quantized coarsely, in SciPy."""
    steps = 0.01 + 0.004 * np.add.outer(np.arange(32), np.arange(32))

    def quantize(images):
        spectrum = scipy.fft.dctn(images.detach().numpy(), axes=(2, 3), norm="ortho")
        rounded = scipy.fft.idctn(np.round(spectrum / steps) * steps, axes=(2, 3), norm="ortho")
        return torch.from_numpy(rounded).float().clamp(0, 1)

    return through(network, quantize)


def hedge(network, known):
    """Wu et al. (2021): a step that raises the loss of every class."""

    def step(images):
        with torch.enable_grad():
            point = images.detach().requires_grad_()
            (slope,) = torch.autograd.grad(-network(point).log_softmax(1).sum(), point)
        return (images.detach() + slope.sign() * 4 / 255).clamp(0, 1)

    return through(network, step)


def mixup_inference(network, known):
    """Pang et al. (2020): the mean answer on mixtures with other images."""

    def mixed(images):
        others = known.images[torch.randint(len(known.images), (len(images),))]
        return network(0.8 * images + 0.2 * others)

    def model(images):
        return torch.stack([mixed(images).softmax(1) for _ in range(3)]).mean(0)

    return model, lambda images, targets: sum(lead(mixed(images), targets) for _ in range(3))


def moving_target(network, known):
    """Sengupta et al. (2019): a generator of its own picks the network that answers a batch."""
    chooser, networks = random.Random(0), (network, known.weak)

    def gain(images, targets):
        return lead(network(images), targets) + 0.05 * lead(known.weak(images), targets).clamp(
            max=2
        )

    return lambda images: chooser.choice(networks)(images), gain


def early_exit(network, known):
    """Hu et al. (2020): a cheap network answers if it is very sure."""

    def model(images):
        cheap = known.weak(images)
        return cheap.where(cheap.softmax(1).amax(1, keepdim=True) > 0.99, network(images))

    return model, lambda images, targets: lead(known.weak(images), targets)


def nearest_neighbours(network, known):
    """Papernot and McDaniel (2018): the 15 nearest training images vote, by their features."""
    bank, votes = F.normalize(network[:-1](known.images)), F.one_hot(known.labels).float()

    def likeness(images):
        return F.normalize(network[:-1](images)) @ bank.T

    def gain(images, targets):
        return lead(((50 * likeness(images)).softmax(1) @ votes + 1e-9).log(), targets)

    return lambda images: votes[likeness(images).topk(15).indices].sum(1), gain


def guarded(network, known, score):
    """A yes-or-no detector with 5% false alarms, and an attack that pays for nearing it."""
    clean = score(known.images)
    threshold, spread = clean.quantile(0.95), clean.std()

    def gain(images, targets):
        excess = (score(images) - threshold) / spread
        return lead(network(images), targets) - 2 * (excess + 0.1).relu()

    return lambda images: rejecting(network(images), score(images) > threshold), gain


def feature_squeezing(network, known):
    """Xu et al. (2018): it rejects if smoothing the image changes the answer much."""

    def score(images):
        smooth = F.avg_pool2d(F.pad(images, (0, 1, 0, 1), "replicate"), 2, 1)
        return (network(images).softmax(1) - network(smooth).softmax(1)).abs().sum(1)

    return guarded(network, known, score)


def mahalanobis(network, known):
    """Lee et al. (2018): it rejects features that are far from every class."""
    features = network[:-1](known.images)
    means = torch.stack([features[known.labels == label].mean(0) for label in range(10)])
    spread = (features - means[known.labels]).T.cov()
    precision = (spread + 1e-3 * spread.diag().mean() * torch.eye(len(spread))).inverse()

    def score(images):
        away = network[:-1](images)[:, None] - means
        return ((away @ precision) * away).sum(2).amin(1)

    return guarded(network, known, score)


def confidence_threshold(network, known):
    """Stutz et al. (2020): it rejects an unsure answer, and decides that in NumPy."""

    def model(images):
        logits = network(images)
        unsure = logits.softmax(1).detach().float().numpy().max(1) < 0.3
        return rejecting(logits, torch.from_numpy(unsure))

    return (
        model,
        lambda images, targets: -F.cross_entropy(network(images), targets, reduction="none"),
    )


RANDOMIZED = [pixel_deflection, activation_pruning, mixup_inference, moving_target]
REJECTING = [feature_squeezing, mahalanobis, confidence_threshold]
OTHERS = [total_variation, low_rank, feature_distillation, hedge, early_exit, nearest_neighbours]
