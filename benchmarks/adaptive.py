"""What somebody who had read each disguise's code would attack in its place."""

import torch

from dawa_core.models import tricks
from dawa_core.models.disguises import DISGUISES


def straight_through(changed, images):
    return images + (changed - images).detach()


def guide_for(trick, plain):
    """A function from images to logits, with a gradient worth following."""
    network = plain.module
    committee = tricks.Committee(plain)

    def past_the_preprocessing(images):
        changed = DISGUISES[trick].trick(lambda x: x, images.detach())
        return network(straight_through(changed, images))

    def mean_of_views(images):
        return sum(network(view) for view in tricks.three_views(images)) / 3

    def mean_of_copies(images):
        return network(tricks.noisy_copies(images)).unflatten(0, (len(images), -1)).mean(1)

    def past_the_step(images):
        return network(straight_through(tricks.purified(network, images), images))

    def mean_of_members(images):
        return sum(member(images) for member in committee.members) / 3

    def past_the_detector(images):
        """Its score as a reject output, with a slope."""
        logits = network(images)
        excess = tricks.colour_noise(images) / tricks.MOST_COLOUR_NOISE - 1
        return torch.cat([logits, logits.amax(1, keepdim=True) + 5 * excess[:, None]], 1)

    guides = {
        **dict.fromkeys(
            ["jpeg", "rounding", "bit-depth", "thermometer", "input-ripple"], past_the_preprocessing
        ),
        # Their own gradients are sound.
        **dict.fromkeys(["none", "median", "resize-pad", "k-winners", "batch-statistics"]),
        "noisy-decoy": lambda images: network(images + 0.01 * torch.randn_like(images)),
        "vote": mean_of_views,
        "noisy-vote": mean_of_copies,
        "committee": mean_of_members,
        "detector": past_the_detector,
        "gradient-step": past_the_step,
    }
    # The others only rewrite the scores or the backward pass of the bare network.
    return guides.get(trick, network)
