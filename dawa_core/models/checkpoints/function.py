"""`package.module:function`: the user's own code builds the model. Never for a browser's input."""

import importlib
import re
import sys
from pathlib import Path

from torch import nn

from dawa_core.core.defense import Defense
from dawa_core.models.supplied import Supplied
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream


def names_function(text: str) -> bool:
    return re.fullmatch(r"[\w.]+:\w+", text) is not None


def from_function(source: str) -> Supplied:
    # A stream of its own, since building a module draws its initial weights.
    with RandomStream("build").active():
        built = _call(source)
    if isinstance(built, nn.Module):
        return Supplied(source, built)
    if not isinstance(built, Defense):
        raise DawaError(f"{source} gives {type(built).__name__}. Return a Defense or a module.")
    is_named = built.name not in (type(built.module).__name__, "function")
    return Supplied(
        built.name if is_named else source,
        built.module,
        class_names=built.class_names,
        layout=built.layout if built.outputs_given else None,
        shape=built.input_shape,
        surrogate=built.surrogate,
        smooth=built.smooth,
        reset=built.reset,
        inner=built.inner,
        published=built.published,
    )


def _call(source: str) -> object:
    module_name, function_name = source.split(":")
    # An installed command, unlike `python -m`, does not look in the current directory.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
        function = getattr(module, function_name, None)
        if not callable(function):
            raise DawaError(f"{module_name} has no function {function_name}. Check the name.")
        return function if isinstance(function, nn.Module) else function()
    except DawaError:
        raise
    except Exception as error:  # The user's code, so the user's to mend.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise DawaError(f"{source} failed with {cause}. Try it in Python from here.") from error
