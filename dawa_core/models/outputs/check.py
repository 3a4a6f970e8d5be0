"""The stop before an audit or a benchmark whose images contradict the default layout."""

from torch import Tensor

from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout
from dawa_core.models.outputs.inference import ImagesAt, OutputsProposal, propose, sample
from dawa_core.models.outputs.probe import probe_outputs
from dawa_core.models.outputs.weighing import LEAST_IMAGES, best_layout
from dawa_core.support.errors import DawaError

_GLANCE_IMAGES = 32
_SELDOM = 1 / 3


def check_default_layout(defense: Defense, images_at: ImagesAt, labels: Tensor) -> None:
    """Raise if nobody gave a layout and the images show a sink that the default one misses.

    Every rejection or dummy would count as a break, and the result would be a plausible 0%.
    """
    if defense.outputs_given or len(labels) < LEAST_IMAGES or len(labels.unique()) < 2:
        return
    default = defense.layout
    if not default.has_sink and labels.max() == default.num_classes - 1:
        return  # The labels need every output.
    # Where each output was declared a class, it is the number of classes that is in doubt.
    num_classes = default.num_classes if default.has_sink else None

    def is_other_sink(layout: Layout) -> bool:
        return layout.has_sink and layout != default

    images, labels = sample(images_at, labels)
    clean = probe_outputs(defense, images, labels, steps=0)
    in_doubt = is_other_sink(best_layout(clean, num_classes))
    if not in_doubt and not default.has_sink and clean.covers(default.width // 2):
        # A reject output may lie low until an image is attacked.
        glance = probe_outputs(defense, images[:_GLANCE_IMAGES], labels[:_GLANCE_IMAGES])
        in_doubt = is_other_sink(best_layout(glance, num_classes))
    if in_doubt:
        proposal = propose(probe_outputs(defense, images, labels), num_classes)
        if is_other_sink(proposal.layout) and not (default.has_sink and _is_idle(proposal)):
            raise DawaError(_contradiction(defense, proposal))


def _is_idle(proposal: OutputsProposal) -> bool:
    """Its rejects seldom win. They only come second, as some do if the lower scores are noise."""
    rejects = proposal.layout.rejects
    caught = sum(row[output] for row in proposal.attacked for output in rejects) / proposal.images
    return bool(rejects) and caught < _SELDOM and not proposal.is_clear


def _contradiction(defense: Defense, proposal: OutputsProposal) -> str:
    default, layout = defense.layout, proposal.layout
    classes = f", with {layout.num_classes} classes" * (layout.num_classes != default.num_classes)
    remedy = "Give" if proposal.is_clear else "More images would settle it. The likeliest is"
    return (
        f"The images contradict the default reading of the {default.width} outputs of "
        f"{defense.name}, {_in_words(default)}. {remedy} outputs={layout.as_python()} "
        f"or --outputs {layout}{classes}. {proposal.evidence} "
        "A layout that you give is never questioned."
    )


def _in_words(default: Layout) -> str:
    count = default.num_classes
    return f"in which output y+{count} means class y" if default.has_sink else "each as a class"
