#!/usr/bin/python3
"""Stands in for systemctl: runs an installed unit's command, and waits until it says that it is ready."""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PATIENCE = 60


def start(unit):
    lines = Path(f"/usr/lib/systemd/system/{unit}.service").read_text().splitlines()
    settings = dict(line.split("=", 1) for line in lines if "=" in line)
    Path("/run", settings.get("RuntimeDirectory", "")).mkdir(exist_ok=True)
    address = f"/run/notify.{os.getpid()}.{unit}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(address)
        notices.settimeout(PATIENCE)
        with open(f"/var/log/{unit}.log", "ab") as log:
            daemon = subprocess.Popen(
                shlex.split(settings["ExecStart"]),
                env={"PATH": os.environ["PATH"], "NOTIFY_SOCKET": address},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        Path(f"/run/{unit}.pid").write_text(str(daemon.pid))
        assert b"READY=1" in notices.recv(4096)


def stop(unit, how=signal.SIGTERM):
    daemon = os.pidfd_open(int(Path(f"/run/{unit}.pid").read_text()))
    signal.pidfd_send_signal(daemon, how)
    assert select.select([daemon], [], [], PATIENCE)[0], f"{unit} does not stop"


def retire(unit):
    # A controller that is revoked stops by itself.
    with suppress(ProcessLookupError):
        stop(unit)


def kill(unit):
    stop(unit, signal.SIGKILL)


ACTIONS = {
    "enable": [start],
    "start": [start],
    "disable": [retire],
    "kill": [kill],
    "restart": [stop, start],
}

verb, *units = (word for word in sys.argv[1:] if word != "--now")
for unit in units:
    for action in ACTIONS[verb]:
        action(unit)
