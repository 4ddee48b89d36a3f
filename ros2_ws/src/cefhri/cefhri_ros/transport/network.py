"""The environment variables that set the network scope of a process's topics. They precede `rclpy.init`."""

import os
from pathlib import Path

from rclpy.utilities import get_rmw_implementation_identifier

from edge_models.errors import ConfigError

ORIGINAL_ENVIRONMENT = dict(os.environ)
"""The environment before any function of this module changed it."""

LARGE_FRAME_PROFILE = str(Path(__file__).with_name("fastdds.xml"))
"""The Fast DDS profile with a shared-memory segment that is large enough for camera frames."""
LOOPBACK_PROFILE = str(Path(__file__).with_name("loopback.xml"))
"""The Fast DDS profile with that segment, and with sockets bound to 127.0.0.1."""
LOOPBACK_CYCLONE_CONFIG = (
    "<CycloneDDS><Domain><General><Interfaces>"
    '<NetworkInterface address="127.0.0.1"/>'
    "</Interfaces></General></Domain></CycloneDDS>"
)
"""The Cyclone DDS configuration with which it sends only from 127.0.0.1."""

_FAST_DDS_2_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_FAST_DDS_3_PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
_PROFILE_VARIABLES = (_FAST_DDS_2_PROFILE_VARIABLE, _FAST_DDS_3_PROFILE_VARIABLE)
# Distributions are named in alphabetical order.
_FIRST_FAST_DDS_3_DISTRIBUTION = "kilted"
# A node with one of these discovers others only through a server.
_DISCOVERY_SERVER_VARIABLES = ("ROS_DISCOVERY_SERVER", "ROS2_EASY_MODE")
# Each of these can name a remote peer or an interface, regardless of the discovery range.
_REMOTE_PEER_VARIABLES = (
    "ROS_STATIC_PEERS",
    *_DISCOVERY_SERVER_VARIABLES,
    "FASTDDS_ENVIRONMENT_FILE",
    *_PROFILE_VARIABLES,
    "CYCLONEDDS_URI",
)


def restrict_to_localhost() -> list[str]:
    """Restrict this process's topics to the local machine.

    Returns:
        The names of the variables that the user had set, and that no longer apply.

    Raises:
        ConfigError: The middleware is neither Fast DDS nor Cyclone DDS. Zenoh, for example, ignores the
            discovery range, and its router serves every local topic on all interfaces.
    """
    if not (_is_fast_dds() or _is_cyclone_dds()):
        raise ConfigError(
            f"The middleware {get_rmw_implementation_identifier()} cannot keep images on this machine, as "
            "`cell.ros_network` requires.",
            hint="Set RMW_IMPLEMENTATION to rmw_fastrtps_cpp or rmw_cyclonedds_cpp, or allow images on the "
            "network with `cell.ros_network: subnet`.",
        )
    ignored_variables = _unset_remote_peer_variables()
    # This is only meaningful with the user's own profile.
    os.environ.pop("RMW_FASTRTPS_USE_QOS_FROM_XML", None)
    # This would override the discovery range that is set below.
    os.environ.pop("ROS_LOCALHOST_ONLY", None)
    # Otherwise a profile in the working directory would be loaded after this package's.
    os.environ["SKIP_DEFAULT_XML_FILE"] = "1"
    if os.environ.get("ROS_DISTRO") == "humble":
        _set_profile(LARGE_FRAME_PROFILE)
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    elif _is_fast_dds():
        _set_profile(LOOPBACK_PROFILE)
        # LOCALHOST would listen on every interface, and answer any machine that names this one as a peer.
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "SYSTEM_DEFAULT"
        # Fail closed: if the profile does not load, there is no default transport.
        os.environ["FASTDDS_BUILTIN_TRANSPORTS"] = "NONE"
    else:
        # The range only disables multicast. Cyclone DDS would still answer a peer on its default interface.
        os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
        os.environ["CYCLONEDDS_URI"] = LOOPBACK_CYCLONE_CONFIG
    return ignored_variables


def enable_large_frames() -> None:
    """Select `LARGE_FRAME_PROFILE` for an unrestricted process, unless the user has selected a profile."""
    if not any(name in os.environ for name in _PROFILE_VARIABLES):
        _set_profile(LARGE_FRAME_PROFILE)


def get_camera_hint(ros_network: str) -> str:
    """Return the reasons why a working camera's frames may not arrive under `cell.ros_network`.

    Each sentence starts with a space, so the result can be appended to a message. It may be empty.
    """
    hint = ""
    if _is_fast_dds():
        # Another user's node is discovered, but cannot open this process's shared memory.
        hint += " Its driver must run as the same user."
    if os.environ.get("ROS_LOCALHOST_ONLY") == "1":
        hint += " Its driver needs ROS_LOCALHOST_ONLY=1, like this cell."
    if ros_network != "subnet":
        for name in filter(ORIGINAL_ENVIRONMENT.get, _DISCOVERY_SERVER_VARIABLES):
            hint += f" Its driver must run without {name}."
        if os.environ.get("CYCLONEDDS_URI") == LOOPBACK_CYCLONE_CONFIG:
            hint += " Its driver's CYCLONEDDS_URI must include the interface 127.0.0.1."
        hint += " If it is on another machine, set `cell.ros_network: subnet`."
    return hint


def _unset_remote_peer_variables() -> list[str]:
    """Unset `_REMOTE_PEER_VARIABLES`, and return those with a value other than this package's profiles."""
    user_variables = []
    for name in _REMOTE_PEER_VARIABLES:
        value = os.environ.pop(name, "")
        if value not in ("", LARGE_FRAME_PROFILE, LOOPBACK_PROFILE, LOOPBACK_CYCLONE_CONFIG):
            user_variables.append(name)
    return user_variables


def _set_profile(profile_path: str) -> None:
    """Make Fast DDS load `profile_path`."""
    os.environ[_FAST_DDS_3_PROFILE_VARIABLE] = profile_path
    # Later distributions log a deprecation warning for this variable. Without ROS_DISTRO, both are set.
    if os.environ.get("ROS_DISTRO", "") < _FIRST_FAST_DDS_3_DISTRIBUTION:
        os.environ[_FAST_DDS_2_PROFILE_VARIABLE] = profile_path


def _is_cyclone_dds() -> bool:
    """Return whether the ROS middleware is Cyclone DDS."""
    return "cyclonedds" in get_rmw_implementation_identifier()


def _is_fast_dds() -> bool:
    """Return whether the ROS middleware is Fast DDS."""
    return "fastrtps" in get_rmw_implementation_identifier()
