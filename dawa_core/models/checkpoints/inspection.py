"""From a checkpoint, the user's overrides and the evidence to a Detection."""

from dataclasses import replace

from dawa_core.data.datasets import DataSource
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.detection import Detection, Setting
from dawa_core.models.checkpoints.evidence import ENOUGH_IMAGES, readings_of
from dawa_core.models.checkpoints.families import count_parameters
from dawa_core.models.checkpoints.layers import ACTIVATIONS
from dawa_core.models.checkpoints.options import (
    CLASS_LISTS,
    NORMALIZATIONS,
    Overrides,
    classes_text,
    parse_classes,
)
from dawa_core.models.checkpoints.search import Search, Variant


def detect(
    checkpoint: Checkpoint, overrides: Overrides, data: DataSource | None, measure: bool = True
) -> Detection:
    """Without `measure`, a file that states every setting is not run at all."""
    offers = _offers(checkpoint)
    given = {k: v for k, v in overrides.variant(checkpoint.channels).items() if k in offers}
    names = None if overrides.classes is None else parse_classes(overrides.classes)
    readings = readings_of(checkpoint, names, data)
    if checkpoint.is_saved and not (measure or given or names):
        readings = [replace(readings[0], images=None)]
    searches = [Search(checkpoint, each, checkpoint.stated.variant | given) for each in readings]
    search = max(searches, key=_accuracy)

    settings = {name: _setting(search, name, given) for name in offers if name != "classes"}
    settings["classes"] = _classes(search, [each for each in searches if each is not search])
    is_usual_stem = search.best["stem"] == checkpoint.family.stems[0] and "stem" not in given
    if is_usual_stem and not search.is_contested("stem"):
        settings.pop("stem", None)
    for name, setting in settings.items():
        choices = tuple(dict.fromkeys([setting.value, *offers[name]]))
        settings[name] = replace(setting, choices=choices)
    detection = Detection(
        name=checkpoint.name,
        architecture=checkpoint.architecture,
        parameters=count_parameters(checkpoint.network(search.best)),
        outputs=checkpoint.outputs,
        input_shape=checkpoint.shape(search.best),
        class_names=tuple(search.reading.class_names),
        settings={name: settings[name] for name in offers if name in settings},
    )
    trial = search.trial
    if trial is None or (trial.guesses and search.reading.is_hunch and search.reading.is_certain):
        return detection
    return replace(
        detection,
        clean_accuracy=_accuracy(search),
        images=len(trial.labels),
        measured_on=search.data_name,
        guesses=_guesses(search),
    )


def variant_of(checkpoint: Checkpoint, detection: Detection) -> Variant:
    """The detected settings, with those in which the family has no choice."""
    variant = {"shortcut": "activated", "stem": checkpoint.family.stems[0]} | detection.overrides
    del variant["classes"]
    return variant


def _offers(checkpoint: Checkpoint) -> dict[str, list[str]]:
    family, outputs = checkpoint.family, checkpoint.outputs
    counts = [outputs, outputs // 2] if outputs % 2 == 0 and outputs >= 4 else [outputs]
    offers = {
        "normalize": [
            name
            for name, (mean, _) in NORMALIZATIONS.items()
            if len(mean) in (1, checkpoint.channels)
        ],
        "size": ["28", "32", "64", "224"],
        "classes": [name for name, n in CLASS_LISTS.items() if n in counts] + [*map(str, counts)],
        "activation": list(ACTIVATIONS),
        "shortcut": list(family.shortcuts),
        "stem": list(family.stems),
    }
    return {name: each for name, each in offers.items() if len(each) > 1 or name == "classes"}


def _accuracy(search: Search) -> float:
    return search.trial.right / len(search.trial.labels) if search.trial else 0


def _guesses(search: Search) -> bool:
    trial = search.trial
    return trial is not None and trial.guesses and len(trial.labels) >= ENOUGH_IMAGES


def _setting(search: Search, name: str, given: Variant) -> Setting:
    checkpoint = search.checkpoint
    if name in given:
        return Setting(given[name], "You chose it.")
    if name not in checkpoint.stated.variant:
        return search.setting(name)
    value, stated = checkpoint.stated.variant[name], f"{checkpoint.stated.sources[name]} states it."
    contradicted = _guesses(search) and not search.reading.is_hunch and not checkpoint.is_saved
    if name == "normalize" and contradicted:
        return Setting(value, search.doubt, needs_confirmation=True)
    return Setting(value, stated)


def _classes(search: Search, others: list[Search]) -> Setting:
    reading, trial = search.reading, search.trial
    count, outputs = len(reading.class_names), search.checkpoint.outputs
    value = classes_text(reading.class_names)
    reason = reading.reason
    if outputs != count:
        reason = f"{reason.removesuffix('.')}, so outputs {count}..{outputs - 1} are their dummies."
    if reading.is_certain:
        return Setting(value, reason)
    if trial is None:
        return Setting(value, reason, needs_confirmation=True)
    if trial.guesses:
        return Setting(value, search.doubt, needs_confirmation=True)
    # Without the user's own classes to count, only the outputs can show that they are twins.
    in_doubt = reading.is_hunch and outputs != count and not trial.has_twins
    if in_doubt or any(_accuracy(other) > _accuracy(search) - 0.1 for other in others):
        either = f"Its {outputs} outputs can be read in more than one way, as with dummy classes."
        return Setting(value, either, needs_confirmation=True)
    return Setting(value, f"{reason.removesuffix('.')}; it gets {trial.score} right.")
