"""The real pages with no server and no browser. Their studies run in this process.

PYTEST_DONT_REWRITE, since a test module imports it before it names it as a plugin.
"""

import json
import pickle

import pytest
from streamlit.testing.v1 import AppTest

from dawa_core.attacks.results import no_progress
from dawa_core.ui import shell, tasks


def _whole_app():
    from dawa_core.ui import shell

    shell.show()


def _follow(slot, study, *arguments, patience=0):
    *_, value = study(*arguments, no_progress)
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def open_page(monkeypatch, tmp_path):
    navigation = shell.st.navigation
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(tasks, "follow", _follow)
    monkeypatch.setattr(tasks, "start", lambda *_: None)

    def opened(name, **link):
        monkeypatch.setattr(
            shell.st, "navigation", lambda _, **options: navigation([shell.page(name)], **options)
        )
        app = AppTest.from_function(_whole_app, default_timeout=600)
        app.query_params.update({key: str(value) for key, value in link.items()})
        app.run()
        failures = [failure.value for failure in (*app.exception, *app.error)]
        assert not failures, failures
        return app

    return opened


def markup(app):
    return "".join(part.proto.body for part in app.get("html") if "<style>" not in part.proto.body)


def components(app, name):
    """What the page sends to each copy of the browser component in assets/web/<name>.js."""
    mounted = (each.proto for each in app.get("bidi_component"))
    return [json.loads(each.json) for each in mounted if each.component_name == f"dawa_{name}"]
