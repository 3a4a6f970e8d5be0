"""What the Benchmark page says about one row of its table."""

from dawa_core.bench.scores import Line
from dawa_core.explain.sentence import Sentence
from dawa_core.fold import State
from dawa_core.text import counted


def line_verdict(line: Line) -> Sentence:
    worst = line.worst_case
    headline = f"{line.defense} keeps at most {worst.value:.1%} at {line.threat}."
    detail = (
        f"That is the worst case over {counted(len(line.scores), 'run')} on "
        f"{counted(line.images, 'image')} (95% interval {worst.low:.1%} to {worst.high:.1%}); "
        f"clean, it gets {line.clean.value:.1%}."
    )
    blind = line.score("autoattack") or line.score("pgd")
    if blind and blind.entrant.dummy_classes and blind.robust.value > worst.value and blind.in_sink:
        gap = 100 * (blind.robust.value - worst.value)
        detail += (
            f" {blind.title} leaves {blind.robust.value:.1%}, {gap:.1f} points too many, and "
            f"{blind.in_sink / blind.robust.value:.0%} of its survivors are in the sink."
        )
        return Sentence(State.SINK, headline, detail)
    return Sentence(State.TRUE if worst.value else State.BROKEN, headline, detail)
