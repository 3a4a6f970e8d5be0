"""DAWA Lab: see, teach and audit the adversarial robustness of image classifiers."""

from dawa_core.defense import Defense
from dawa_core.errors import DawaError, DawaWarning
from dawa_core.referee import Verdict, verify
from dawa_core.version import __version__
