"""The ways to read a model's outputs and a set's labels: the usual ones, and fitted ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from dawa_core.core.layout import Layout
from dawa_core.models.outputs.responses import Responses

Known = Layout | int | None
"""The model's layout or its number of classes, where that is given or stated."""

_LEAST_REJECT_SHARE = 0.15


@dataclass(frozen=True)
class Reading:
    layout: Layout
    shift: int = 0
    """Added to each label: -1 if they count from 1, and 1 if a background class comes first."""
    is_fitted: bool = field(default=False, compare=False)


def usual_readings(
    labels: Tensor, width: int, known: Known, are_numbers: bool = True
) -> list[Reading]:
    """The dullest first. Labels that are no numbers cannot count from 1, nor be sorted as text."""
    readings = []
    for shift in (0, -1, 1) if are_numbers else (0, 1):
        needed = max(2, int(labels.max()) + shift + 1)
        if isinstance(known, Layout):
            layouts = [known] if shift < 1 else []
        elif shift == 1:
            layouts = [Layout.plain(width)] if known in (None, width) else []
        else:
            # The set's number of classes is only the last of those that the model may have.
            counts = [known] if known else [width, width // 2, width - 1, (width - 1) // 2, needed]
            first_number = -shift if are_numbers else None
            layouts = [each for count in counts for each in _layouts(count, width, first_number)]
        if labels.min() + shift >= 0:
            readings += [Reading(each, shift) for each in layouts if each.num_classes >= needed]
    return list(dict.fromkeys(readings))


def fitted_readings(responses: Responses, usual: list[Reading], count: int | None) -> list[Reading]:
    shift, width = usual[0].shift if usual else 0, responses.width
    labels = responses.labels + shift
    needed, present = max(2, int(labels.max()) + 1), len(labels.unique())
    readings = [
        Reading(layout, shift, is_fitted=True)
        for each in dict.fromkeys([count] if count else [width, width // 2, width - 1, needed])
        # The outputs of classes that the images lack would be fitted at random. This also keeps
        # every table about as small as the logits.
        if each >= needed and present > 0.75 * each
        for layout in _fitted_layouts(responses, labels, each)
        if count or len(layout.rejects) < 2  # Together, absent classes take over from all others.
    ]
    return [reading for reading in dict.fromkeys(readings) if reading not in usual]


def _fitted_layouts(responses: Responses, labels: Tensor, num_classes: int) -> Iterator[Layout]:
    """Each class takes one output, and each of the rest rejects or joins the class it is like."""
    profiles, width = responses.profiles, responses.width
    takes_over = responses.takeover_shares.amax(0).median(0).values >= _LEAST_REJECT_SHARE
    # The naming with the largest sum gets the most images right. The logits settle ties.
    votes = functional.one_hot(responses.winner, width) + profiles
    merit = votes.new_zeros(num_classes, width).index_add(0, labels, votes)
    for own in (list(range(num_classes)), _match(merit)):
        likest = (profiles.T @ profiles[:, own]).argmax(1).tolist()
        meanings = [None if takes_over[output] else each for output, each in enumerate(likest)]
        for meaning, output in enumerate(own):
            meanings[output] = meaning
        yield Layout(tuple(meanings))
    if width == 2 * num_classes:
        # Where classes are much alike, outputs are easier to pair than to name one by one.
        twins = _match((profiles.T @ profiles).fill_diagonal_(-1))
        mutual = [(one, twin) for one, twin in enumerate(twins) if one == twins[twin] < twin]
        if len(pairs := torch.tensor(mutual, device="cpu")) == num_classes:
            named = pairs[_match(merit[:, pairs].sum(2))]
            yield Layout(tuple((named.flatten().argsort() // 2).tolist()))


def _match(merit: Tensor) -> list[int]:
    """A different column for each row, with the largest total merit."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and needed only here.

    return list(linear_sum_assignment(merit.numpy(), maximize=True)[1].tolist())


def _layouts(count: int, width: int, first_number: int | None) -> Iterator[Layout]:
    """The classes in blocks or interleaved, with a reject last or first if one output is over."""
    copies, over = divmod(width, max(count, 1))
    if count < 2 or not copies or over > 1:
        return
    classes, rejects = range(count), (None,) * over
    for table in ((*classes,) * copies, tuple(c for c in classes for _ in range(copies))):
        yield Layout(table + rejects)
        yield Layout(rejects + table)
    if first_number is not None:
        # ImageFolder sorts the folders of numbered classes as text: 0, 1, 10, 11, 2, ...
        as_text = sorted(classes, key=lambda meaning: str(meaning + first_number))
        yield Layout((*as_text,) * copies + rejects)
