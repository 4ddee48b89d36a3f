"""The FastAPI application that every page builds on: login, templates and protection from other sites."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.middleware.base import RequestResponseEndpoint

from fl_coordinator.errors import CoordinatorError, CredentialsError
from fl_coordinator.protocol.wire_model import sanitize_text
from fl_coordinator.transport.network import is_loopback
from fl_coordinator.web.password import PasswordFile
from fl_coordinator.web.sessions import SESSION_LIFETIME_S, SessionStore

MAX_BODY_BYTES = 100_000_000
# For the paths that need no login.
_MAX_PUBLIC_BODY_BYTES = 4000
# The paths that another site may link to.
_ENTRY_PATHS = ("/", "/login")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; media-src blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With `no-referrer`, a form would not send its origin.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # A tablet must not cache video.
    "Cache-Control": "no-store",
}


class Site:
    """A password-protected web application. Every route that is added to `app` requires the login.

    Args:
        title: The heading of every page.
        password_directory: The directory of the site's `PasswordFile`.
        password_command: The command that sets the password, which the login page shows.
        asset_directories: Further directories, each with the subdirectories `templates` and `static`.
    """

    def __init__(
        self,
        title: str,
        password_directory: Path,
        password_command: str,
        asset_directories: Sequence[Path] = (),
    ) -> None:
        self._title = title
        self._password_command = password_command
        self._password_file = PasswordFile(password_directory)
        self._sessions = SessionStore(self._password_file)

        directories = [Path(__file__).parent, *asset_directories]
        loader = FileSystemLoader([directory / "templates" for directory in directories])
        self.templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        static_files = StaticFiles()
        static_files.all_directories = [directory / "static" for directory in directories]

        self.app = FastAPI(openapi_url=None)
        self.app.mount("/static", static_files)
        self.app.middleware("http")(self._guard_request)
        self.app.get("/login")(self._show_login_page)
        self.app.post("/login")(self._log_in)
        self.app.post("/logout")(self._log_out)
        self.register_error_handler([CoordinatorError], str)
        self.register_error_handler([RequestValidationError], _format_validation_error)

    def register_error_handler(
        self, error_types: Sequence[type[Exception]], format_message: Callable[[Any], str]
    ) -> None:
        """Respond to each of `error_types` with status 400 and the text `format_message(error)`."""

        def handle_error(_request: Request, error: Exception) -> Response:
            return _build_error_response(HTTPStatus.BAD_REQUEST, format_message(error))

        for error_type in error_types:
            self.app.add_exception_handler(error_type, handle_error)

    def render_template(
        self, template_name: str, status_code: int = HTTPStatus.OK, **variables: object
    ) -> Response:
        """Render a template with `variables` and the site's `title`, as an HTML response."""
        template = self.templates.get_template(template_name)
        return HTMLResponse(template.render(title=self._title, **variables), status_code)

    def get_session_token(self, request: Request) -> str:
        """Return the token in the request's cookie, which identifies its browser, or an empty string."""
        return request.cookies.get(_get_cookie_name(request), "")

    async def _guard_request(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Reject `request` or pass it to its route, and add the security headers to the response."""
        response = self._check_request(request) or await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    def _check_request(self, request: Request) -> Response | None:
        """Check the host, origin, session and length of `request`. Return the rejection, if there is one."""
        path = request.scope["path"]
        # DNS rebinding: another site can point its own name at this machine. TLS already prevents that.
        if request.scope["scheme"] == "http" and not is_loopback(_get_host_name(request)):
            message = "Open this page as 127.0.0.1 or localhost."
            return _build_error_response(HTTPStatus.MISDIRECTED_REQUEST, message)
        if _is_cross_origin(request):
            return _build_error_response(HTTPStatus.FORBIDDEN, "That request did not come from this page.")
        if path == "/login" or path.startswith("/static/"):
            return _check_body_length(request, _MAX_PUBLIC_BODY_BYTES)
        if self._sessions.is_valid(self.get_session_token(request)):
            return _check_body_length(request, MAX_BODY_BYTES)
        if path.startswith("/api/"):
            return _build_error_response(HTTPStatus.UNAUTHORIZED, "Log in again.")
        return redirect_to("/login")

    def _show_login_page(self) -> Response:
        """Handle GET /login."""
        return self._render_login_page(HTTPStatus.OK, error_message=None)

    def _log_in(self, request: Request, password: Annotated[str, Form()] = "") -> Response:
        """Handle POST /login: set the session cookie, or show the form again with the error."""
        try:
            token = self._sessions.start_session(password, request.client.host if request.client else "")
        except CredentialsError as error:
            return self._render_login_page(HTTPStatus.UNAUTHORIZED, error_message=str(error))
        response = redirect_to("/")
        response.set_cookie(
            _get_cookie_name(request),
            token,
            max_age=SESSION_LIFETIME_S,
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="strict",
        )
        return response

    def _log_out(self, request: Request) -> Response:
        """Handle POST /logout: end the request's session."""
        self._sessions.end_session(self.get_session_token(request))
        return redirect_to("/login")

    def _render_login_page(self, status_code: int, error_message: str | None) -> Response:
        """Render the login form or, if no password is set, the instructions for setting one."""
        return self.render_template(
            "login.html",
            status_code,
            error_message=error_message,
            password_command=self._password_command,
            has_password=bool(self._password_file.read_hash()),
        )


def redirect_to(path: str) -> Response:
    """Build a response that makes the browser GET `path`."""
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


def _get_host_name(request: Request) -> str:
    """Return the request's Host header, without its port and without the brackets of an IPv6 address."""
    host = request.headers.get("host", "")
    if host.endswith("]"):
        return host[1:-1]
    return host.rsplit(":", maxsplit=1)[0].strip("[]")


def _get_cookie_name(request: Request) -> str:
    """Return the session cookie's name, which includes the port.

    A browser shares cookies between ports, and one machine may serve several pages.
    """
    port = request.headers.get("host", "").rpartition(":")[2].strip("[]")
    return f"cefhri-{port}"


def _is_cross_origin(request: Request) -> bool:
    """Return whether another origin started `request`, other than by a link to one of `_ENTRY_PATHS`.

    The cookie's SameSite attribute is not enough, since it does not distinguish the ports of one machine.
    """
    headers = request.headers
    if request.method in ("GET", "HEAD"):
        is_from_other_origin = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        return is_from_other_origin and request.scope["path"] not in _ENTRY_PATHS
    return headers.get("origin") != f"{request.scope['scheme']}://{headers.get('host', '')}"


def _check_body_length(request: Request, max_bytes: int) -> Response | None:
    """Return a rejection if the body of `request` has no declared length, or exceeds `max_bytes`."""
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > max_bytes:
        message = f"A request must state its length, and hold at most {max_bytes:,} bytes."
        return _build_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    return None


def _build_error_response(status_code: int, message: str) -> Response:
    """Build a response whose body is `message`, as one line of plain text."""
    return PlainTextResponse(sanitize_text(message), status_code)


def _format_validation_error(error: RequestValidationError) -> str:
    """Describe the first invalid parameter of a request."""
    first_error = error.errors()[0]
    return f"The request is not valid ({first_error['loc'][-1]}: {first_error['msg']})."
