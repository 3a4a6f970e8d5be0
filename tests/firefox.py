"""A stock Firefox, driven over WebDriver BiDi. Playwright drives only a build of its own."""

import json
import os
import shutil
import socket
from contextlib import contextmanager

from browsing import eventually, free_port, listening
from websockets.sync.client import connect

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


class Tab:
    def __init__(self, connection):
        self.connection, self.errors = connection, []
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self.context = self.call("browsingContext.create", type="tab")["context"]
        size = {"width": 1440, "height": 900}
        self.call("browsingContext.setViewport", context=self.context, viewport=size)

    def call(self, method, **parameters):
        self.connection.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        while (message := json.loads(self.connection.recv(timeout=240)))["type"] == "event":
            if message["params"]["type"] == "javascript" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def goto(self, url):
        self.call("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def evaluate(self, expression):
        script = {"expression": f"JSON.stringify(({expression}) ?? null)", "awaitPromise": False}
        answer = self.call("script.evaluate", target={"context": self.context}, **script)
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def wait_for(self, expression):
        eventually(lambda: self.evaluate(expression))

    def click(self, element):
        """With the mouse, on what the expression gives."""
        self.wait_for(f"!!{element}")
        self.evaluate(f"{element}.scrollIntoView({{block: 'center', behavior: 'instant'}})")
        box = self.evaluate(f"{element}.getBoundingClientRect()")
        x, y = round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)
        actions = [{"type": "pointerMove", "x": x, "y": y}]
        actions += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        mouse = {"type": "pointer", "id": "mouse", "actions": actions}
        self.call("input.performActions", context=self.context, actions=[mouse])


@contextmanager
def firefox(folder):
    port = free_port()
    command = [FIREFOX, "--headless", "--profile", folder, f"--remote-debugging-port={port}"]
    with socket.socket() as dead_end:
        # Whatever Firefox would fetch for itself goes to a proxy that never listens.
        dead_end.bind(("127.0.0.1", 0))
        proxy = {"type": 1, "socks": "127.0.0.1", "socks_port": dead_end.getsockname()[1]}
        proxy |= {"failover_direct": False, "allow_bypass": False}
        (folder / "user.js").write_text(
            "".join(f'user_pref("network.proxy.{k}", {json.dumps(v)});\n' for k, v in proxy.items())
        )
        with (
            listening(command, port, env=os.environ | {"HOME": str(folder)}),
            connect(f"ws://127.0.0.1:{port}/session", proxy=None, max_size=None) as connection,
        ):
            yield Tab(connection)
