"""The login, the request checks and the HTTP server that both pages share."""

import socket

import pytest

from dev_support.browser import PASSWORD, HttpClient
from fl_coordinator.errors import CredentialsError, NetworkError
from fl_coordinator.web import server, sessions
from fl_coordinator.web.password import PasswordFile, generate_password
from fl_coordinator.web.server import serve_app
from fl_coordinator.web.site import MAX_BODY_BYTES, Site


@pytest.fixture
def changes():
    """Gets an entry for each request that reaches POST /api/change."""
    return []


@pytest.fixture
def site(tmp_path, changes):
    site = Site("press", tmp_path, "cefhri password")
    site.app.get("/")(lambda: "home")
    site.app.get("/api/secret")(lambda: "secret")
    site.app.post("/api/change")(lambda: changes.append(1))
    PasswordFile(tmp_path).set_password(PASSWORD)
    return site


@pytest.fixture
def client(site, tmp_path):
    with serve_app(site.app, "127.0.0.1", 0, tmp_path) as url:
        yield HttpClient(url)


def test_nothing_is_shown_or_changed_without_a_login(client, changes):
    port = client.headers["Origin"].rpartition(":")[2]
    for cookie in (None, "cefhri-1=", f"cefhri-{port}=guess"):
        assert client.send_request("/", Cookie=cookie).headers["Location"] == "/login"
        assert client.send_request("/api/secret", Cookie=cookie).status == 401
        assert client.send_request("/api/change", {}, Cookie=cookie).status == 401
    assert client.send_request("/static/../templates/base.html").status == 404
    session_cookie = client.log_in(f"{PASSWORD} ").headers["Set-Cookie"]
    assert "HttpOnly" in session_cookie
    assert "SameSite=strict" in session_cookie
    assert client.send_request("/api/secret").json == "secret"
    assert changes == []


def test_session_ends_on_logout_on_a_new_password_and_on_expiry(client, tmp_path, monkeypatch):
    for end_session in (
        lambda: client.post_form("/logout", {}),
        lambda: PasswordFile(tmp_path).set_password(PASSWORD),
    ):
        client.log_in()
        assert client.send_request("/api/secret").status == 200
        end_session()
        assert client.send_request("/api/secret").status == 401
    monkeypatch.setattr(sessions, "SESSION_LIFETIME_S", 0)
    assert client.log_in().status == 303
    assert client.send_request("/api/secret").status == 401


def test_page_without_a_password_rejects_every_login_and_says_how_to_set_one(client, tmp_path):
    password_path = tmp_path / "page-password"
    assert PASSWORD.encode() not in password_path.read_bytes()
    assert password_path.stat().st_mode & 0o077 == 0
    password_path.unlink()
    response = client.log_in("")
    assert response.status == 401
    assert b"no password yet" in response.body
    with pytest.raises(CredentialsError, match="10 to 200"):
        PasswordFile(tmp_path).set_password("short")
    password = generate_password()
    PasswordFile(tmp_path).set_password(password)
    assert client.log_in(password).status == 303


def test_failed_logins_are_rate_limited(client, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_FAILED_LOGINS", 2)
    for _ in range(2):
        assert b"not the password" in client.log_in("guess").body
    assert b"too many" in client.log_in().body
    monkeypatch.setattr(sessions, "FAILED_LOGIN_WINDOW_S", 0)
    assert client.log_in().status == 303


def test_cross_origin_and_oversized_requests_are_rejected_even_with_the_cookie(client, changes):
    client.log_in()
    for origin in (None, "null", "http://127.0.0.1:1", "http://other.test"):
        assert client.send_request("/api/change", {}, Origin=origin).status == 403
        assert client.post_form("/login", {"password": PASSWORD}, Origin=origin).status == 403
    assert client.send_request("/api/secret", Sec_Fetch_Site="same-site").status == 403
    assert client.send_request("/login", Host="other.test:80").status == 421
    for host in ("localhost", "[::1]:80", "[::1]"):
        assert client.send_request("/login", Host=host).status == 200
    assert client.send_request("/api/change", b"", Content_Length=str(MAX_BODY_BYTES + 1)).status == 413
    assert client.log_in("x" * 5000).status == 413
    assert changes == []
    assert client.send_request("/api/change", {}).status == 200
    assert changes == [1]


def test_non_loopback_host_is_served_over_tls_with_a_persistent_certificate(site, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "is_loopback", lambda _: False)
    certificate_path = tmp_path / "page.pem"
    served_certificates = set()
    for _ in range(2):
        with serve_app(site.app, "127.0.0.1", 0, tmp_path) as url:
            assert url.startswith("https://")
            client = HttpClient(url, ca_file=certificate_path)
            assert "Secure" in client.log_in().headers["Set-Cookie"]
            served_certificates.add(certificate_path.read_bytes())
    assert len(served_certificates) == 1


def test_port_in_use_raises_an_error_with_a_hint(site, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(NetworkError, match="another port"),
    ):
        serve_app(site.app, "127.0.0.1", listener.getsockname()[1], tmp_path).__enter__()


def test_invalid_certificate_raises_an_error_with_a_hint(site, tmp_path):
    with pytest.raises(CredentialsError, match="one PEM file"):
        serve_app(site.app, "127.0.0.1", 0, tmp_path, tmp_path / "page-password").__enter__()
