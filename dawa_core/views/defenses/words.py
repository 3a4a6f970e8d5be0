"""A bundled defense's model card, and what was found in an upload, in words."""

from dawa_core.core.layout import Layout, State
from dawa_core.models.bundled import LARGE
from dawa_core.models.loading import Detection
from dawa_core.models.outputs.inference import OutputsProposal
from dawa_core.models.storage import Card
from dawa_core.support.text import duration
from dawa_core.views.defenses.matrix import Matrix
from dawa_core.views.sentence import Sentence

ABOUT = {
    "undefended": "Ordinary training, with no defense: the control that every attack should break.",
    "pgd-at": "Adversarial training on PGD images. No dummy classes: the honest control.",
    "mart": "Adversarial training that gives more weight to images that it gets wrong when clean.",
    "consistency": "Adversarial training that makes two attacked views of an image agree.",
    "self-ensemble": (
        "A randomized defense: four noisy resolutions of the image go in, and CrossMax merges "
        "eight predictions. It has no adversarial training."
    ),
}
_SETTING_TITLES = {"normalize": "Input normalisation", "size": "Input size"}
_CREDIT = "CIFAR, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton"
_JPEG = "The training images had been through JPEG at quality 95; the test images are exact."


def about(card: Card) -> str:
    base = ABOUT[card.method.partition("+")[0]].partition(" No dummy")
    if not card.layout.has_sink:
        return "".join(base)
    if card.layout.rejects:
        return f"{base[0]} A last phase sends attacked images to one output that rejects them."
    return f"{base[0]} A last phase, DUCAT, sends attacked images to each class's dummy."


def caveat(name: str) -> str:
    kind = "The paper's network," if name == LARGE else "A small model"
    return f"{kind} trained by this project. It is not the authors' model."


def _classes(layout: Layout) -> str:
    dummies = " and their dummies" if layout.has_dummies else ""
    reject = " and a reject" if layout.rejects else ""
    return f"{layout.num_classes:,} classes{dummies}{reject}"


def card_facts(name: str, card: Card, parameters: int) -> dict[str, str]:
    layout = card.layout
    data = f"{card.training_images:,} images of {card.data}. {_CREDIT}."
    return {
        "Architecture": f"{card.architecture}, {parameters:,} parameters",
        "Outputs": f"{layout.width}: {_classes(layout)}",
        "Input": f"{' x '.join(map(str, card.input_shape))}, raw values in [0, 1]",
        "Data": f"{data} {_JPEG}" if name.startswith("cifar100/") else data,
        "Training": (
            f"{len(card.history)} epochs, {duration(card.training_seconds)} on {card.trained_on}"
        ),
        "Seed": str(card.seed),
        **card.notes,
    }


def setting_title(name: str) -> str:
    return _SETTING_TITLES.get(name, name.replace("_", " ").capitalize())


def layout_remark(proposal: OutputsProposal, matrix: Matrix) -> str:
    layout = matrix.words.layout
    remark = (
        f"Each of {proposal.images} images was attacked until another output won. A row is a true "
        f"class and a column an output. The outlined cells are safe if the outputs are {layout}."
    )
    if len(matrix.rows) < sum(map(any, proposal.attacked)):
        remark += f" Only {len(matrix.rows)} of the classes are shown."
    if proposal.is_clear and proposal.layout != layout:
        return f"{remark} The images suggest {proposal.layout} instead: correct Outputs above."
    return f"{remark} If each class gathers at some other output, correct Outputs above."


def summary(detection: Detection) -> Sentence:
    headline = (
        f"{detection.name}: {detection.architecture}, {detection.parameters:,} parameters, "
        f"{_classes(detection.layout)}."
    )
    detail = "No labelled image has one of its classes, so its accuracy is unknown."
    if detection.clean_accuracy is not None:
        detail = (
            f"Clean accuracy {detection.clean_accuracy:.0%} on {detection.images} images of "
            f"{detection.measured_on}."
        )
    if detection.guesses:
        return Sentence(
            State.BROKEN, headline, f"{detail} That may be guessing: check the settings."
        )
    if detection.unconfirmed:
        return Sentence(None, headline, f"{detail} Please check the marked settings.")
    return Sentence(State.TRUE, headline, detail)
