"""A checkpoint's classes and outputs: the table's clear winner, or else a question."""

from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout
from dawa_core.data.labels import numbered_classes
from dawa_core.models.checkpoints.detection import Setting
from dawa_core.models.checkpoints.evidence import ENOUGH_IMAGES
from dawa_core.models.checkpoints.options import classes_text
from dawa_core.models.checkpoints.search import Search
from dawa_core.models.outputs.inference import OutputsProposal, evidence_for, propose
from dawa_core.models.outputs.readings import usual_readings
from dawa_core.models.outputs.responses import respond
from dawa_core.models.outputs.table import LEAST_IMAGES, weigh

_OR_A_SINK = " No output shows as a dummy or a reject: if some are, give --outputs."


class Meaning:
    """What a checkpoint's outputs are taken for, and the settings that say so."""

    def __init__(self, search: Search, in_full: bool) -> None:
        self._search, self._evidence, self._table = search, search.evidence, search.table
        self.proposal = self._attack_if_in_doubt(in_full)
        self.reading = self._table.best.reading if self._table else search.evidence.readings[0]
        if self._table and self.reading.is_fitted and not self._table.best.is_shown:
            self.reading = self._table.rows[0].reading
        self.layout, self._names = self.reading.layout, search.evidence.names_for(self.reading)
        self.class_names = self._names or numbered_classes(self.layout.num_classes)

    def classes(self) -> Setting:
        evidence, table, layout = self._evidence, self._table, self.layout
        value, data = classes_text(self.class_names), self._search.data_name
        if evidence.knows_names:
            return Setting(value, evidence.reason)
        or_a_sink = _OR_A_SINK if evidence.lacks_classes(self.reading) else ""
        if self._names is None and not evidence.is_hunch:
            doubt = (
                f"{data} names {len(evidence.names or ())} classes, and the model seems to have "
                f"{layout.num_classes}. Name them all, in the order of its outputs.{or_a_sink}"
            )
            return Setting(value, doubt, needs_confirmation=True, placeholder="names.txt")
        if table is None:
            doubt = (evidence.reason if self._names else "Nothing names its outputs.") + or_a_sink
        elif self._search.doubt or or_a_sink:
            absent = f"{data} has images for only some of its {layout.width} outputs."
            doubt = (self._search.doubt or absent) + or_a_sink
        elif layout.has_dummies and evidence.known is None and table.best.has_few_classes:
            doubt = f"If its dummies are classes that the set lacks, give --classes {layout.width}."
        elif not (doubt := self._close(with_these_names=False)):
            reason = evidence.reason.removesuffix(".")
            return Setting(value, f"{reason}; it gets {table.best.score} right.")
        return Setting(value, doubt, needs_confirmation=True)

    def outputs(self) -> Setting | None:
        """None if each output is plainly its class, or if the classes' names must come first."""
        table, layout, data = self._table, self.layout, self._search.data_name
        value, count, block = str(layout), layout.num_classes, layout.outputs[: layout.num_classes]
        if isinstance(self._evidence.known, Layout):
            return Setting(value, "The file states it.")
        if self._names is None and is_default(layout):
            return None
        if table and table.best.layout != layout:
            doubt = (
                f"The images of {data} suggest that its outputs are in another order than the "
                "classes, but not in which. Give --classes in that order, or --outputs."
            )
            return Setting(value, doubt, needs_confirmation=True, placeholder="LIST")
        shown = f" {evidence_for(table.best)}" if table and table.best.is_shown else ""
        if doubt := self._close(with_these_names=True):
            return Setting(value, doubt, needs_confirmation=True)
        if is_default(layout):
            dummies = f"Outputs {count}..{layout.width - 1} are taken for the classes' dummies."
            return Setting(value, dummies + shown) if layout.has_dummies else None
        if len(layout.rejects) == layout.width - count == 1:
            doubt = f"With {count} classes, output {layout.rejects[0]} is taken for a reject."
        elif self.reading.is_fitted or layout.outputs not in (block, block * 2):
            doubt = f"The images of {data} show other outputs than the usual ones."
        else:
            return Setting(value, f"Its classes are in ImageFolder's order for {data}.{shown}")
        return Setting(value, doubt + shown, needs_confirmation=True)

    def _close(self, with_these_names: bool) -> str:
        """The flags of readings that are not far behind: with these classes, or with others."""
        if self._table is None or (best := self._table.best).guesses:
            return ""
        flags = []
        for row in self._table.rows:
            if row.reading.is_fitted or row.is_right.equal(best.is_right) or row.guesses:
                continue
            names = self._evidence.names_for(row.reading)
            if names is None or (names, row.layout) == (self.class_names, self.layout):
                continue  # No flag would choose it.
            if not best.is_far_ahead_of(row) and (names == self.class_names) == with_these_names:
                classes = Setting(classes_text(names), "").as_flag("classes")
                flags.append(f"{classes} --outputs {row.layout}")
        return f"The images cannot tell this from {' or '.join(flags)}." if flags else ""

    def _attack_if_in_doubt(self, in_full: bool) -> OutputsProposal | None:
        """An attack is dear, so it is for a sink that may lie low, or one that is to be shown."""
        search, evidence = self._search, self._evidence
        if self._table is None or len((best := self._table.best).labels) < LEAST_IMAGES:
            return None
        may_hide_a_sink = evidence.known is None and evidence.lacks_classes(best.reading)
        if not may_hide_a_sink and not (in_full and best.layout.has_sink):
            return None
        count = max(ENOUGH_IMAGES, min(len(best.labels), search.affordable // 4))
        data, network = search.sample(search.best, count), search.checkpoint.network(search.best)
        responses = respond(Defense(network, evidence.width), data.images(), data.labels)
        if may_hide_a_sink:
            attacked = weigh(responses, evidence.readings, evidence.known)
            if not attacked.best.layout.has_sink:
                return None
            self._table, best = attacked, attacked.best
        # Weighed afresh, so that a page can say where the images contradict a given layout.
        others = usual_readings(data.labels, evidence.width, best.layout.num_classes)
        return propose(weigh(responses, [best.reading, *others], best.layout.num_classes).best)


def is_default(layout: Layout) -> bool:
    return layout in (Layout.plain(layout.num_classes), Layout.with_dummies(layout.num_classes))
