"""A page's login sessions, with a rate limit on failed logins."""

import secrets
import threading
import time
from collections import deque
from typing import NamedTuple

from fl_coordinator.errors import CredentialsError
from fl_coordinator.web.password import PasswordFile

SESSION_LIFETIME_S = 12 * 3600
# A remote host may fail to log in this often within the window.
MAX_FAILED_LOGINS = 5
FAILED_LOGIN_WINDOW_S = 60.0


class _Session(NamedTuple):
    """A login: when it expires in monotonic time, and the password hash that it was granted under."""

    expiry_s: float
    password_hash: bytes


class _FailedLogin(NamedTuple):
    """A wrong password: when it was sent in monotonic time, and from where."""

    time_s: float
    remote_host: str


class SessionStore:
    """Sessions in memory, by token. A restart or a new password ends all of them."""

    def __init__(self, password_file: PasswordFile) -> None:
        self._password_file = password_file
        self._sessions: dict[str, _Session] = {}
        self._failed_logins: deque[_FailedLogin] = deque()
        self._login_lock = threading.Lock()

    def start_session(self, password: str, remote_host: str) -> str:
        """Verify `password`, and return the token of a new session.

        Raises:
            CredentialsError: If `password` is wrong, or `remote_host` has exceeded the rate limit.
        """
        # Logins are serialized, or concurrent attempts would all pass the rate limit.
        with self._login_lock:
            now_s = time.monotonic()
            password_hash = self._password_file.read_hash()
            if self._count_recent_failures(remote_host, now_s) >= MAX_FAILED_LOGINS:
                raise CredentialsError(
                    "There have been too many wrong passwords.", hint="Try again in a minute."
                )
            if not self._password_file.verify_password(password):
                self._failed_logins.append(_FailedLogin(now_s, remote_host))
                raise CredentialsError("That is not the password.")
            self._remove_expired_sessions(now_s)
            token = secrets.token_urlsafe()
            self._sessions[token] = _Session(now_s + SESSION_LIFETIME_S, password_hash)
            return token

    def is_valid(self, token: str) -> bool:
        """Return whether `token` belongs to an unexpired session that began under the current password."""
        session = self._sessions.get(token)
        return (
            session is not None
            and time.monotonic() < session.expiry_s
            and session.password_hash == self._password_file.read_hash()
        )

    def end_session(self, token: str) -> None:
        """End the session that has `token`, if there is one."""
        self._sessions.pop(token, None)

    def _count_recent_failures(self, remote_host: str, now_s: float) -> int:
        """Discard the failed logins from before the window, and count the remaining ones of `remote_host`."""
        while self._failed_logins and self._failed_logins[0].time_s < now_s - FAILED_LOGIN_WINDOW_S:
            self._failed_logins.popleft()
        return sum(failure.remote_host == remote_host for failure in self._failed_logins)

    def _remove_expired_sessions(self, now_s: float) -> None:
        """Delete the sessions that have expired at `now_s`."""
        # Iterate over a copy, since `end_session` may run on another thread.
        for token, session in list(self._sessions.items()):
            if session.expiry_s <= now_s:
                self.end_session(token)
