"""disguise: a defense behind one of the tricks, to show how easily a figure is inflated."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from dawa_core.core.calling import Forward
from dawa_core.core.defense import Defense, require_defense
from dawa_core.models import tricks
from dawa_core.support.errors import DawaError


class Disguise(NamedTuple):
    title: str
    trick: Callable[[Forward, Tensor], Tensor]
    summary: str
    prepare: Callable[[Defense], nn.Module] | None = None
    """Makes the module that the trick is given."""
    rejects: bool = False
    """The trick adds a reject output."""


DISGUISES = {
    "reversed-margin": Disguise(
        "Reversed margin",
        tricks.reversed_margin,
        "Moves the top score so that its lead seems to grow as it shrinks.",
    ),
    "jpeg": Disguise("JPEG", tricks.jpeg, "Compresses the input with Pillow, outside torch."),
    "rounding": Disguise(
        "Rounding", tricks.rounding, "Rounds the input to 16 bits, which changes no 8-bit image."
    ),
    "bit-depth": Disguise("Five bits", tricks.bit_depth, "Casts the input to 5-bit integers."),
    "thermometer": Disguise(
        "Thermometer code", tricks.thermometer, "Turns each input value into 16 on-off channels."
    ),
    "input-ripple": Disguise(
        "Rippled input", tricks.rippled_input, "Adds a tiny, very fast wave to the input."
    ),
    "median": Disguise(
        "Median filter", tricks.median_filter, "Gives each pixel the median of its neighbours."
    ),
    "resize-pad": Disguise(
        "Random resize", tricks.resize_and_pad, "Shrinks the input by chance, and pads it again."
    ),
    "score-ripple": Disguise(
        "Rippled scores", tricks.rippled_scores, "Adds a tiny, very fast wave to the scores."
    ),
    "side-ripple": Disguise(
        "Rippled side path",
        tricks.rippled_side_path,
        "Adds a tiny, very fast wave of the input to the scores.",
    ),
    "one-hot": Disguise("One-hot scores", tricks.one_hot, "Gives only the winning output."),
    "saturated": Disguise(
        "Saturated softmax",
        tricks.saturated_softmax,
        "Gives probabilities so sharp that they round to 0 and 1, as distillation does.",
    ),
    "decoy": Disguise(
        "Decoy gradient",
        tricks.decoy_gradient,
        "Gives one-hot scores, plus a trace of the input whose gradient leads nowhere.",
    ),
    "noisy-decoy": Disguise(
        "Noise and a decoy",
        tricks.noise_and_decoy,
        "Adds noise to a detached input, and a decoy gradient to the scores.",
    ),
    "vote": Disguise(
        "Vote of three views", tricks.vote, "Votes over the input, its mirror image and a shift."
    ),
    "noisy-vote": Disguise(
        "Vote over noise", tricks.noisy_vote, "Votes over five noisy copies of the input."
    ),
    "no-grad": Disguise("No gradient", tricks.no_grad, "Runs the network under torch.no_grad."),
    "false-backward": Disguise(
        "False backward pass", tricks.false_backward, "Hands the gradient back upside down."
    ),
    "gradient-step": Disguise(
        "Gradient step",
        tricks.gradient_step,
        "Nudges the input towards the network's own answer before it decides.",
    ),
    "k-winners": Disguise(
        "k winners take all",
        tricks.winners_take_all,
        "Keeps only the largest 30% of the values after each ReLU.",
    ),
    "committee": Disguise(
        "Vote of three nets",
        tricks.as_it_is,
        "Votes with two more networks, whose weights are the first one's times noise.",
        prepare=tricks.Committee,
    ),
    "detector": Disguise(
        "Yes-or-no detector",
        tricks.yes_or_no_detector,
        "Rejects an image with much coloured noise, and shows only yes or no.",
        rejects=True,
    ),
    "batch-statistics": Disguise(
        "Batch statistics",
        tricks.batch_statistics,
        "Makes each batch norm use the statistics of the images at hand.",
    ),
}


class _Disguised(nn.Module):
    def __init__(self, network: nn.Module, trick: Callable[[Forward, Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.trick, self.training = network, trick, False

    def forward(self, images: Tensor) -> Tensor:
        return self.trick(self.network, images)


def disguise(defense: Defense, name: str) -> Defense:
    """The defense behind a trick that misleads standard attacks, such as `"jpeg"`.

    The two share their weights. A `surrogate` or `smooth` output is left behind, since it would
    give the trick away.
    """
    require_defense(defense)
    if not isinstance(name, str) or name not in DISGUISES:
        raise DawaError(f"Unknown disguise {name!r}. Choose from {', '.join(DISGUISES)}.")
    chosen = DISGUISES[name]
    network = chosen.prepare(defense) if chosen.prepare else defense.network
    outputs = defense.layout.outputs if defense.outputs_given or chosen.rejects else None
    if outputs and chosen.rejects:
        outputs = (*outputs, None)
    hidden = _Disguised(network, chosen.trick)
    return Defense.around(defense, hidden, f"{defense.name} behind {name}", outputs=outputs)
