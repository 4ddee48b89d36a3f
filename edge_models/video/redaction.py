"""Removing credentials from a camera's address, so that it may be logged."""

import re
from pathlib import Path

# Cameras take passwords in the user information, the path and the query, so only the scheme and the host are
# kept. An `@` after a delimiter may end a password that contains the delimiter, which hides the host.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)"
    r"(?:(?:[^/?#]*@)?(?P<host>(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?)(?:[/?#][^@]*)?\Z)?",
    re.IGNORECASE,
)
# A mistyped URL: a scheme, `user:password@`, or a parameter that is named like a secret.
_URL_LIKE_PATH = re.compile(r"^[a-z]{3,}:|:.*@|(pass\w*|pwd|token|key|auth\w*)=", re.IGNORECASE)


def redact_url(url: str) -> str:
    """Return the scheme, host and port of `url`. A device's path is returned unchanged."""
    if "://" not in url:
        return url
    match = _URL.match(url)
    return f"{match['scheme']}{match['host'] or '...'}" if match else "the camera's URL"


def redact_path(path: Path) -> str:
    """Return the text of a `path` that does not exist, unless it resembles a URL."""
    return "the given path, which resembles a URL" if _URL_LIKE_PATH.search(str(path)) else str(path)
