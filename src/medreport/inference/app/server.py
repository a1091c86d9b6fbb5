"""Serves the app on loopback.

The server keeps nothing between requests. The browser holds a study's files, and sends them again when the
user corrects a view or the indication. So tabs share nothing, and an open page survives a restart.
"""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from medreport.data.context import INDICATION
from medreport.errors import MedreportError
from medreport.inference.app.examples import Example
from medreport.inference.app.rendering import render
from medreport.inference.app.result import MAX_INDICATION_CHARACTERS, ForceableError, generate_result
from medreport.inference.app.uploads import MAX_BYTES, MAX_FILES, TOO_MUCH, group_into_studies, uploads_of
from medreport.inference.generator import ReportGenerator
from medreport.training.data_origin import Origin

HOST = "127.0.0.1"
_HEADERS = [
    # The browser then refuses anything from elsewhere, and any script that is not one of the app's files.
    ("Content-Security-Policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("Cache-Control", "no-store"),
]
_SHUTDOWN_SECONDS = 3  # An unfinished upload may delay Ctrl-C by this long.


class App:
    """The page of one model, and the answers to its requests. `model_name` is what the user called it."""

    def __init__(self, generator: ReportGenerator, model_name: str, examples: Sequence[Example]) -> None:
        self._generator = generator
        self._examples = examples
        self._lock = threading.Lock()  # Grad-CAM hooks into the one model, so studies take turns.
        self._render = partial(
            render,
            model=f"{model_name} ({_describe(generator)})",
            reads_chests=generator.reads_chests,
            reads_indication=INDICATION in generator.context,
            max_indication=MAX_INDICATION_CHARACTERS,
        )

    def routes(self) -> list[Route | Mount]:
        """Returns the addresses that the page uses."""
        return [
            Route("/", self._page),
            Route("/examples/{name}", self._example_file),
            Route("/studies", partial(_answer_form, self._studies), methods=["POST"]),
            Route("/report", partial(_answer_form, self._report), methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ]

    def _page(self, _: Request) -> Response:
        """Returns the page, without a result."""
        limits = {"files": MAX_FILES, "bytes": MAX_BYTES, "message": TOO_MUCH}
        return HTMLResponse(self._render("page.html", examples=self._examples, limits=limits))

    def _example_file(self, request: Request) -> Response:
        """Returns an image of an example, which the page then sends like a user's own."""
        for example in self._examples:
            if content := example.files.get(request.path_params["name"]):
                return Response(content, media_type="application/octet-stream")
        return _refusal("The app was restarted, and no longer has this example.", 404)

    def _studies(self, form: FormData) -> Response:
        """Returns the name of each study in a folder, with the indices of its files."""
        return JSONResponse(list(group_into_studies(uploads_of(form)).items()))

    def _report(self, form: FormData) -> Response:
        """Returns one study's result as HTML."""
        views = [str(view) for view in form.getlist("view")]
        indication = str(form.get("indication", "")).strip()
        with self._lock:
            result = generate_result(self._generator, uploads_of(form), views, indication, "force" in form)
        render_result = partial(self._render, result=result, indication=indication)
        return HTMLResponse(render_result("result.html", as_text=render_result("report.txt")))


def serve(app: App, port: int) -> None:
    """Serves the app until Ctrl-C or SIGTERM."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise MedreportError(f"Cannot listen on port {port}: {reason}. Choose one with --port.") from None
    local_only = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    config = uvicorn.Config(
        Starlette(routes=app.routes(), middleware=[local_only]),
        headers=_HEADERS,
        log_level="warning",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    print(f"The page is at http://{HOST}:{port}. Ctrl-C stops it.", flush=True)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


async def _answer_form(answer: Callable[[FormData], Response], request: Request) -> Response:
    """Receives a form, and answers it in a thread. The form's files are deleted afterwards."""
    own_origin = f"http://{request.headers['host']}"
    if request.headers.get("origin", own_origin) != own_origin:
        return _refusal("Only the app's own page may send it files.", 403)
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        return _refusal(TOO_MUCH, 413)
    try:
        async with request.form(max_files=MAX_FILES) as form:
            return await run_in_threadpool(answer, form)
    except ForceableError as error:
        return _refusal(str(error), 409)  # At this status the page offers to generate the report anyway.
    except MedreportError as error:
        return _refusal(str(error), 400)
    except ClientDisconnect:
        return _refusal("The upload was interrupted.", 400)


def _refusal(message: str, status: int) -> Response:
    """Returns a message that the page shows in place of a result."""
    return PlainTextResponse(message, status)


def _describe(generator: ReportGenerator) -> str:
    """Returns a model's method and, where its folder says, what it was trained on."""
    method = generator.config.method.rpartition(":")[2]
    origin = Origin.load(generator.folder)
    if origin is None:
        return method
    noun = "synthetic studies" if origin.synthetic else "studies"
    return f"{method}, trained on {origin.training_studies:,} {noun} of {origin.dataset}"
