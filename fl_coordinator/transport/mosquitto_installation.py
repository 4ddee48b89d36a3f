"""Locating Mosquitto, and adapting to its version and to its distribution's AppArmor profile."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from fl_coordinator.errors import NetworkError

APPARMOR_PROFILE_PATH = Path("/etc/apparmor.d/mosquitto")
ACL_PLUGIN_FILENAME = "mosquitto_acl_file.so"

# The first version with the ACL plugin, and the first without the `acl_file` option.
_ACL_PLUGIN_VERSION = (2, 1)
_ACL_OPTION_REMOVAL_VERSION = (3, 0)
# Relative to the installation prefix, with and without Debian's multiarch directory.
_PLUGIN_DIRECTORY_PATTERNS = ("lib*", "lib*/mosquitto", "lib/*-linux-*", "lib/*-linux-*/mosquitto")


def find_mosquitto() -> str:
    """Return the path of the Mosquitto executable. Raise NetworkError if it is not installed."""
    executable = shutil.which("mosquitto", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin")
    if executable is None:
        raise NetworkError(
            "Mosquitto is not installed.", hint="Install it, or use a broker with `broker.external`."
        )
    return executable


def format_acl_settings(executable: str, acl_filename: str) -> str:
    """Return the lines of mosquitto.conf with which the Mosquitto at `executable` enforces `acl_filename`.

    Raises:
        NetworkError: That version needs the ACL plugin, and it is not installed.
    """
    version = _read_version(executable)
    prefix = Path(executable).resolve().parent.parent
    if version >= _ACL_PLUGIN_VERSION:
        for pattern in _PLUGIN_DIRECTORY_PATTERNS:
            if plugin_path := next(prefix.glob(f"{pattern}/{ACL_PLUGIN_FILENAME}"), None):
                return f"plugin {plugin_path}\nplugin_opt_acl_file {acl_filename}\n"
    if version >= _ACL_OPTION_REMOVAL_VERSION:
        raise NetworkError(
            f"Mosquitto {version[0]} needs {ACL_PLUGIN_FILENAME}, which is not in {prefix / 'lib'}.",
            hint="Install Mosquitto's plugins, or Mosquitto 2.",
        )
    return f"acl_file {acl_filename}\n"


def get_apparmor_hint(log_text: str, config_directory: Path) -> str:
    """Return the command that lets Mosquitto read `config_directory`, if AppArmor explains `log_text`.

    Otherwise return "". Ubuntu's profile allows only /etc/mosquitto, and only root can extend it.
    """
    if "Unable to open" not in log_text or not APPARMOR_PROFILE_PATH.exists():
        return ""
    rule = shlex.quote(f'"{config_directory.resolve()}/*" r,')
    local_rules_path = APPARMOR_PROFILE_PATH.parent / "local" / APPARMOR_PROFILE_PATH.name
    return (
        "Its AppArmor profile does not allow that directory. Run: "
        f"echo {rule} | sudo tee -a {local_rules_path} && sudo apparmor_parser -r {APPARMOR_PROFILE_PATH}"
    )


def _read_version(executable: str) -> tuple[int, int]:
    """Return the major and minor version that `executable` prints, or (0, 0) if it prints none."""
    usage = subprocess.run([executable, "-h"], capture_output=True, errors="replace", check=False).stdout
    match = re.search(r"version (\d+)\.(\d+)", usage)
    return (int(match[1]), int(match[2])) if match else (0, 0)
