"""The stop before an attack whose images contradict the default layout, or their own labels."""

from torch import Tensor

from dawa_core.core.defense import Defense
from dawa_core.models.outputs.inference import ImagesAt, evidence_for, sample, shift_in_words
from dawa_core.models.outputs.readings import Known, Reading, usual_readings
from dawa_core.models.outputs.responses import STEPS, respond
from dawa_core.models.outputs.table import LEAST_IMAGES, WeighedReading, weigh
from dawa_core.support.errors import DawaError

_LEAST_TO_SHOW_A_SHIFT = 5
_GLANCE_IMAGES = 32
_WIDEST_ALWAYS_GLANCED_AT = 256


def check_default_layout(defense: Defense, images_at: ImagesAt, labels: Tensor) -> None:
    """Raise if another reading of the outputs or of the labels is far ahead of the default one.

    Every rejection or dummy would count as a break, or every label name its neighbour, and the
    result would be a plausible 0%.
    """
    if len(labels) < _LEAST_TO_SHOW_A_SHIFT or len(labels.unique()) < 2:
        return
    layout = defense.layout
    known: Known = None  # Where each output is a class, their number is in doubt.
    if defense.outputs_given or len(labels) < LEAST_IMAGES:
        known = layout
    elif layout.has_sink:
        known = layout.num_classes
    needs_every_output = labels.max() == layout.width - 1
    if labels.min() == 0 and (known is layout or needs_every_output):
        return
    readings = usual_readings(labels.cpu(), layout.width, known)
    images, labels = sample(images_at, labels)

    def best(count: int, steps: int) -> WeighedReading:
        responses = respond(defense, images[:count], labels[:count], steps)
        return weigh(responses, readings, known).best

    default, row = Reading(layout), best(len(labels), steps=0)
    # A reject output may lie low until an image is attacked.
    is_worth_a_glance = layout.width <= max(_WIDEST_ALWAYS_GLANCED_AT, 2 * len(labels.unique()))
    if row.reading == default and known is None and is_worth_a_glance:
        row = best(_GLANCE_IMAGES, STEPS)
    if row.reading != default and known is not layout:
        row = best(len(labels), STEPS)
    if row.reading != default:
        raise DawaError(_contradiction(defense, row))


def _contradiction(defense: Defense, row: WeighedReading) -> str:
    default, layout = defense.layout, row.layout
    sentences = [shift_in_words(row)] if row.reading.shift else []
    if layout == default:
        return f"The images contradict their labels on {defense.name}. {sentences[0]}"
    count = default.num_classes
    meaning = f"in which output y+{count} means class y" if default.has_sink else "each as a class"
    if row.is_shown:
        classes = "" if layout.num_classes == count else f", with {layout.num_classes} classes"
        remedy = f"Give outputs={layout.as_python()} or --outputs {layout}{classes}."
        sentences += [remedy, evidence_for(row)]
    else:
        sentences += ["They do not show what each means: give that with outputs= or --outputs."]
    return (
        f"The images contradict the default reading of the {default.width} outputs of "
        f"{defense.name}, {meaning}. {' '.join(sentences)} "
        "A layout that you give is never questioned."
    )
