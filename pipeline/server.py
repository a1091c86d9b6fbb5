"""Prefect's server, on loopback. Prefect reads its settings on import, so this module imports none of it."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import requests
from filelock import FileLock

from medreport import telemetry
from medreport.errors import MedreportError
from medreport.files import write_text
from pipeline.processes import CrashError, python, tethered
from pipeline.state import state_folder, try_lock

HOST = "127.0.0.1"
STARTING = 600  # seconds; the first start builds the database


@contextmanager
def connected(port: int | None = None, *, temporary: bool = False) -> Iterator[str]:
    """Points Prefect at a server, and yields its address.

    That is the one in PREFECT_API_URL, or else the project's own if it runs. Failing both, one starts for
    the block: on `port` for other commands too, or a `temporary` one with no page and no scheduler.
    """
    home = _configure()
    with ExitStack() as stack:
        if api := os.environ.get("PREFECT_API_URL", "").rstrip("/"):
            if not _answers(api):
                raise MedreportError("No Prefect server answers at PREFECT_API_URL. Start it, or unset that.")
        else:
            with FileLock(home / "locks" / "starting"):  # two servers must not build one database together
                api = _find_or_start(home, port, temporary, stack)
        os.environ["PREFECT_API_URL"] = api
        yield api.removesuffix("/api")


def _configure() -> Path:
    home = state_folder()
    telemetry.switch_off()
    os.environ.update(
        PREFECT_HOME=str(home),
        PREFECT_SERVER_UI_STATIC_DIRECTORY=str(home / "ui"),
        PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW="ignore",
        no_proxy=",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST])),
    )
    os.environ.setdefault("PREFECT_LOGGING_CONFIG_PATH", str(Path(__file__).with_name("logging.yml")))
    return home


def _find_or_start(home: Path, port: int | None, temporary: bool, stack: ExitStack) -> str:
    if not try_lock("server", stack):
        return (home / "address").read_text(encoding="utf-8")
    if port is None:
        stack.close()  # the lock is for a standing server
        if not temporary:
            raise MedreportError(
                "A pool needs a standing Prefect server. Run `python -m pipeline server` in this project, "
                "or set PREFECT_API_URL."
            )
        return stack.enter_context(_server(home, 0, "--no-ui", "--no-scheduler"))
    api = stack.enter_context(_server(home, port))
    write_text(home / "address", api)
    return api


@contextmanager
def _server(home: Path, port: int, *options: str) -> Iterator[str]:
    try:
        with socket.create_server((HOST, port)) as probe:
            port = probe.getsockname()[1]
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise MedreportError(f"Cannot listen on port {port}: {reason}. Choose one with --port.") from None
    address, log = f"http://{HOST}:{port}", home / "server.log"
    command = python("prefect", "server", "start", "--host", HOST, "--port", str(port), *options)
    env = {
        "PREFECT_SERVER_UI_API_URL": "/api",  # so that the page works through a tunnel
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": address,  # by default, any site that the user opens
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",  # the flows use none
    }
    print("Starting Prefect's server.", file=sys.stderr)
    with log.open("ab") as out, tethered(command, env, stdout=out) as process:
        deadline = time.monotonic() + STARTING
        while not _answers(f"{address}/api"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise CrashError(f"Prefect's server did not start. See {log}.")
            time.sleep(0.2)
        yield f"{address}/api"


def _answers(api: str) -> bool:
    try:
        return requests.get(f"{api}/health", timeout=30).status_code in (200, 401, 403)
    except requests.RequestException:
        return False
