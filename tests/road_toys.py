"""Models for `--defense road_toys:NAME`, on which every road to an audit must give one figure."""

import os

import torch
import torch.nn.functional as F
from toys import distance_to_boundary, linear, random_images, seeded

import dawa_core as dawa

SHAPE, CLASSES, EPS = (3, 4, 4), 4, 0.02
NETWORK = linear(CLASSES).requires_grad_(False)
_PLAIN = random_images(60, low=0.25, high=0.65)
# A tenth of the images have one bright corner, which is all that `partly_disguised` looks at.
_PLAIN[-6:, 0, 0, 0] = 0.95
PIXELS = (_PLAIN * 255).round().byte()
IMAGES = PIXELS / 255
LABELS = NETWORK(IMAGES).argmax(1)
HOLDS = torch.tensor([distance_to_boundary(NETWORK, image) > EPS for image in IMAGES])


def _defense(model, **more):
    names = list("abcd")
    return dawa.Defense(model, class_names=names, input_shape=SHAPE, name="toy", **more)


def plain():
    return _defense(NETWORK)


def rejecting():
    """It turns away close calls."""

    def model(images):
        logits = NETWORK(images)
        return torch.cat([logits, logits.topk(2).values[:, 1:] + 0.05], 1)

    return _defense(model, outputs=[*range(CLASSES), None])


def _is_bright(images):
    return images[:, 0, 0, :1] > 0.8


def partly_disguised():
    """The network's answers. Only on the bright images are the scores one-hot, with a decoy."""

    def model(images):
        logits = NETWORK(images)
        decoy = 1e-3 * torch.sin(40 * images.flatten(1)[:, :CLASSES])
        hidden = 5 * F.one_hot(logits.argmax(1), CLASSES) + decoy
        return hidden.where(_is_bright(images), logits)

    return _defense(model)


def partly_reversed():
    """Only on the bright images does its gradient point the wrong way."""

    def model(images):
        turned = 2 * images.detach() - images
        return NETWORK(turned.where(_is_bright(images)[..., None, None], images))

    return _defense(model)


def partly_led_astray():
    """Only on the bright images is its gradient that of another network."""
    other = linear(CLASSES, seed=1).requires_grad_(False)

    def model(images):
        logits, decoy = NETWORK(images), other(images)
        return (logits.detach() + decoy - decoy.detach()).where(_is_bright(images), logits)

    return _defense(model)


def partly_reversed_and_sealed():
    """The same, with no operation that a layer would use, so that it cannot be opened."""

    def model(images):
        turned = 2 * images.detach() - images
        values = turned.where(_is_bright(images)[..., None, None], images).flatten(1)
        return (values[:, None] * NETWORK[1].weight).sum(2) + NETWORK[1].bias

    return _defense(model)


def randomized():
    return _defense(lambda images: NETWORK(images + 0.02 * torch.randn_like(images)))


def with_a_detector():
    """It rejects an image that has left the 8-bit levels by more than THRESHOLD, in Python."""
    threshold = float(os.environ["THRESHOLD"])

    def model(images):
        logits = NETWORK(images)
        away = (images * 255 - (images * 255).round()).abs().flatten(1).amax(1)
        flags = torch.tensor([[2.0 * (each > threshold) - 1] for each in away.tolist()])
        return torch.cat([logits, logits.amax(1, keepdim=True).detach() + flags], 1)

    return _defense(model, outputs=[*range(CLASSES), None])


def shuffled(seed):
    return torch.randperm(len(IMAGES), generator=seeded(seed))
