"""Locating the executables of the ROS nodes."""

import os
from importlib.resources import files
from pathlib import Path

from cefhri.errors import ServiceError

# In a source checkout, `make setup` builds the ROS workspace beside the `cefhri` package.
_CHECKOUT_INSTALL_PREFIX = Path(str(files("cefhri"))).parent / "ros2_ws" / "install"


def get_node_command(node_name: str) -> list[str]:
    """Return the command line that starts a ROS node.

    The sourced workspaces, in `AMENT_PREFIX_PATH`, take precedence over the one that `make setup` built.

    Raises:
        ServiceError: No workspace has the node's executable.
    """
    relative_path = Path("lib", "cefhri", node_name)
    for prefix in os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep):
        if prefix and (prefix / relative_path).is_file():
            return [str(prefix / relative_path)]
    executable = _CHECKOUT_INSTALL_PREFIX / relative_path
    if executable.is_file():
        setup_script = _CHECKOUT_INSTALL_PREFIX / "local_setup.sh"
        return ["sh", "-c", '. "$0" && exec "$@"', str(setup_script), str(executable)]
    raise ServiceError(
        "The ROS nodes are not built.", hint="Run `make setup`, or source the workspace that has them."
    )
