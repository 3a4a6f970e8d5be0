"""Real proxies on loopback, in front of a dashboard on `port`. Each yields its public address."""

import os
import re
import shutil
import sys
from contextlib import contextmanager

from browsing import ROOT, free_port, listening

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
JUPYTER_TOKEN = "only-for-this-test"


@contextmanager
def nginx(folder, port):
    """With the very block that the docs give, which leaves `Host` at nginx's default."""
    docs = (ROOT / "docs" / "dashboard.md").read_text(encoding="utf-8")
    location = re.search(r"```nginx\n(.*?)```", docs, re.S)[1].replace("8501", str(port))
    kinds, own = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"), free_port()
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{own}; {location} }} }}"
    )
    with listening([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], own):
        yield f"http://127.0.0.1:{own}/dawa"


@contextmanager
def jupyter(folder, port):
    """A user's server as a hub starts it, with jupyter-server-proxy."""
    own = free_port()
    command = [sys.executable, "-m", "jupyter_server", "--allow-root", "--log-level=ERROR"]
    command += ["--ip=127.0.0.1", f"--port={own}", "--ServerApp.base_url=/user/a@b.org/"]
    folders = {f"JUPYTER_{kind}_DIR": str(folder) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | folders | {"JUPYTER_TOKEN": JUPYTER_TOKEN}
    with listening(command, own, cwd=folder, env=environment):
        yield f"http://127.0.0.1:{own}/user/a@b.org/proxy/{port}"
