"""A page's password, which is stored only as a salted scrypt hash."""

import hashlib
import hmac
import secrets
import unicodedata
from pathlib import Path

from fl_coordinator.errors import CredentialsError
from fl_coordinator.storage.files import write_file_atomically

MIN_PASSWORD_LENGTH = 10
MAX_PASSWORD_LENGTH = 200
_SALT_BYTES = 16
# Easy to type on a tablet, and no two characters look alike.
_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"


def generate_password() -> str:
    """Generate a random password: three groups of four characters, joined by hyphens."""
    groups = ["".join(secrets.choice(_ALPHABET) for _ in range(4)) for _ in range(3)]
    return "-".join(groups)


class PasswordFile:
    """The file in `directory` that holds the salt and hash of a page's password."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "page-password"

    def read_hash(self) -> bytes:
        """Return the salt and hash, or empty bytes if no password is set. Each `set_password` changes it."""
        return self._path.read_bytes() if self._path.exists() else b""

    def set_password(self, password: str) -> None:
        """Store the hash of `password` with a new salt. Raise CredentialsError if its length is invalid."""
        if not MIN_PASSWORD_LENGTH <= len(password.strip()) <= MAX_PASSWORD_LENGTH:
            raise CredentialsError(
                f"A password needs {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters.",
                hint="Choose another.",
            )
        write_file_atomically(self._path, _hash_password(password, secrets.token_bytes(_SALT_BYTES)))

    def verify_password(self, password: str) -> bool:
        """Return whether `password` matches the stored hash. If no password is set, none matches."""
        stored_hash = self.read_hash()
        return hmac.compare_digest(stored_hash, _hash_password(password, stored_hash[:_SALT_BYTES]))


def _hash_password(password: str, salt: bytes) -> bytes:
    """Return `salt`, followed by the scrypt hash of the normalized `password`."""
    # A tablet's keyboard adds a space after a word, and may compose accented characters differently.
    normalized_password = unicodedata.normalize("NFKC", password.strip()).encode(errors="replace")
    return salt + hashlib.scrypt(normalized_password, salt=salt, n=1 << 14, r=8, p=5)
