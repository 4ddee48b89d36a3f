"""Real Chromium and a plain HTTP client, for the pages' tests and benchmark."""

import http.client
import json
import shutil
import ssl
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import sync_playwright

PASSWORD = "correct horse"
# Action names that a browser or a spreadsheet would evaluate if they were not escaped.
HTML_LIKE_NAME = '<img src=x onerror="window.ran=1"> & "co"'
FORMULA_LIKE_NAME = "=1+1;@SUM(A1)"


@contextmanager
def launch_chromium():
    """Yield a Playwright browser in which only loopback resolves, so a page that needs the internet fails."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "Chromium is not on the PATH. `make test` installs it."
    resolver_rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=executable, args=[resolver_rules])) as browser,
    ):
        yield browser


def log_in(page, url, password=PASSWORD):
    """Open `url` in the Playwright `page`, submit the login form, and return `page`."""
    page.goto(url)
    page.fill("#password", password)
    page.click("text=Log in")
    page.wait_for_url(url)
    return page


class HttpResponse(NamedTuple):
    """A response that has been read completely."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        """The parsed body. It asserts that the status is 200."""
        assert self.status == 200, self.body
        return json.loads(self.body)


class HttpClient:
    """Sends requests to `url` with the headers of a same-origin page; over HTTPS if `ca_file` is given."""

    def __init__(self, url, ca_file=None):
        self._host = urlsplit(url).netloc
        self._tls_context = ssl.create_default_context(cafile=ca_file) if ca_file else None
        self.headers = {"Origin": url.rstrip("/")}

    def send_request(self, path, body=None, **header_overrides):
        """Send a GET, or a POST if there is a `body`, which is sent as JSON if it is a dict.

        In `header_overrides`, an underscore stands for a hyphen, and a value of None omits the header.
        """
        headers = self.headers | {name.replace("_", "-"): value for name, value in header_overrides.items()}
        headers = {name: value for name, value in headers.items() if value}
        if isinstance(body, dict):
            body = json.dumps(body)
            headers["Content-Type"] = "application/json"
        if self._tls_context:
            connection = http.client.HTTPSConnection(self._host, context=self._tls_context)
        else:
            connection = http.client.HTTPConnection(self._host)
        with closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())

    def post_form(self, path, fields, **header_overrides):
        """Post `fields` as a URL-encoded form."""
        content_type = "application/x-www-form-urlencoded"
        return self.send_request(path, urlencode(fields), Content_Type=content_type, **header_overrides)

    def log_in(self, password=PASSWORD):
        """Submit the login form and, if it is accepted, send the session cookie from then on."""
        response = self.post_form("/login", {"password": password})
        if response.status == 303:
            self.headers["Cookie"] = response.headers["Set-Cookie"].partition(";")[0]
        return response
