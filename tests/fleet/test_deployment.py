"""The deployment in docs/reference/fleet.md: nginx and Flower, on 127.0.0.1."""

import contextlib
import os
import runpy
import shutil
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

import circlet
from support.fleet import Fleet, assert_near, central_step, weights_of
from support.paths import EXAMPLES

pytestmark = pytest.mark.slow
APP = EXAMPLES / "fleet"
EXAMPLE = runpy.run_path(str(APP / "local_fleet.py"))
HOST = "127.0.0.1"
AHEAD = """
import datetime, runpy
import flwr.supercore.date, flwr.supernode.cli.flower_supernode, circlet.fleet, email.utils

class Ahead(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return real.now(tz) + datetime.timedelta(seconds=10)

real, datetime.datetime = datetime.datetime, Ahead
runpy.run_module("circlet.fleet.supernode", run_name="__main__")
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Site:
    """A server with its proxy. The SuperLink is at `private`, and devices come to `public`."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.private, self.public, self.device_port = free_ports(3)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
        self.environment = inherited | EXAMPLE["STAY_LOCAL"] | {"FLWR_HOME": str(folder)}
        self.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def call(self, line, *more):
        options = {"cwd": self.folder, "env": self.environment, "timeout": 240}
        subprocess.run([*line.split(), *map(str, more)], check=True, **options)

    def start(self, port, line, *more):
        options = {"cwd": self.folder, "env": self.environment, "start_new_session": True}
        process = subprocess.Popen([*line.split(), *map(str, more)], **options)
        self.cleanup.callback(EXAMPLE["kill"], process)
        self.cleanup.callback(process.wait, 30)
        self.cleanup.callback(process.terminate)
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
                return
            time.sleep(0.2)
        pytest.fail(f"{line} did not start")

    def start_proxy(self):
        server = (APP / "nginx.conf").read_text().replace("/etc/fleet", str(self.folder))
        server = server.replace("8443", f"{HOST}:{self.public}").replace(
            ":8000", f":{self.private}"
        )
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {paths}\n{server} }}"
        )
        self.start(self.public, "nginx -e stderr -c nginx.conf -p", self.folder)

    def status(self, port, path):
        trust = ssl.create_default_context(cafile=self.folder / "server.pem")
        headers = {"content-type": "application/protobuf"}
        url = f"https://{HOST}:{port}{path}"
        return httpx.post(url, headers=headers, verify=trust, trust_env=False).status_code


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not all(map(shutil.which, ("nginx", "openssl", "ssh-keygen"))):
        pytest.skip("run: apt-get install nginx-light openssl openssh-client")
    with contextlib.ExitStack() as cleanup:
        site = Site(tmp_path_factory.mktemp("site"), cleanup)
        site.call(
            "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=fleet "
            f"-addext subjectAltName=IP:{HOST} -keyout server.key -out server.pem"
        )
        (site.folder / "config.toml").write_text(
            f'[superlink.fleet]\naddress = "{HOST}:{site.private}"\n'
            f'root-certificates = "{site.folder}/server.pem"\n'
        )
        site.start(
            site.private,
            f"flower-superlink --host {HOST} --port {site.private} --database fleet.db "
            "--ssl-ca-certfile server.pem --ssl-certfile server.pem --ssl-keyfile server.key "
            "--enable-supernode-auth --disable-runtime-dependency-installation",
        )
        site.start_proxy()
        yield site


def test_the_public_port_has_only_the_devices_api_and_that_needs_a_key(site):
    trust = ssl.create_default_context(cafile=site.folder / "server.pem")
    schema = httpx.get(f"https://{HOST}:{site.private}/openapi.json", verify=trust, trust_env=False)
    paths = schema.json()["paths"]
    assert {"/v1/control/start-run", "/v1/fleet/pull-messages"} <= paths.keys()
    expected = {path: 401 if path.startswith("/v1/fleet/") else 403 for path in paths}
    assert {path: site.status(site.public, path) for path in paths} == expected
    assert site.status(site.private, "/v1/control/list-runs") == 200


def test_a_device_whose_clock_is_ahead_trains_through_the_proxy(site):
    files = Fleet(site.folder)
    parts = files.add_random(10)
    (site.folder / "ahead.py").write_text(AHEAD)
    site.call("ssh-keygen -q -t ecdsa -b 384 -f device1 -N", "")
    site.call("flwr supernode register device1.pub fleet")
    site.start(
        site.device_port,
        f"python ahead.py --superlink {HOST}:{site.public} --port {site.device_port} "
        "--root-certificates server.pem --auth-supernode-private-key device1 --node-config",
        EXAMPLE["as_flag"](files.devices[1].node_config),
    )
    config = {"model": files.source, "output": files.output, "rounds": 1, "min-devices": 1}
    config |= {"optimizer": "sgd", "lr": 0.5, "batch-size": 64, "timeout": 120, "keep-best": False}
    site.call("flwr run", APP, "fleet", "--stream", "--run-config", EXAMPLE["as_flag"](config))
    expected = central_step(weights_of(files.model), parts, 0.5)
    assert_near(weights_of(circlet.load(files.output)), expected)
