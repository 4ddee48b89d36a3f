"""Restricting a node to localhost. Every address in these tests is a loopback address."""

import os
import socket

import pytest
from sensor_msgs.msg import Image

from cefhri_ros.transport import network
from dev_support.synthetic import make_frames, write_video
from dev_support.udp_sockets import get_bound_udp_addresses
from edge_models.errors import ConfigError

# Stands in for another machine, with a discovery server or a peer.
PEER_ADDRESS = "127.0.0.2"
PEER_PROFILE_TEMPLATE = """<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
<participant profile_name="site" is_default_profile="true"><rtps><builtin><initialPeersList>
<locator><udpv4><address>{address}</address><port>{port}</port></udpv4></locator>
</initialPeersList></builtin></rtps></participant></profiles>"""


def test_no_user_setting_exposes_images_to_a_peer(probe, tmp_path, monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as peer_socket:
        peer_socket.bind((PEER_ADDRESS, 0))
        peer_port = peer_socket.getsockname()[1]
        # Fast DDS loads a profile of this name from the working directory.
        monkeypatch.chdir(tmp_path)
        profile_path = tmp_path / "DEFAULT_FASTRTPS_PROFILES.xml"
        profile_path.write_text(PEER_PROFILE_TEMPLATE.format(address=PEER_ADDRESS, port=peer_port))
        environment_file_path = tmp_path / "servers.json"
        environment_file_path.write_text(f'{{"ROS_DISCOVERY_SERVER": "{PEER_ADDRESS}:{peer_port}"}}')
        peer_variables = {
            "ROS_STATIC_PEERS": PEER_ADDRESS,
            "ROS_DISCOVERY_SERVER": f"{PEER_ADDRESS}:{peer_port}",
            "ROS2_EASY_MODE": PEER_ADDRESS,
            "FASTDDS_ENVIRONMENT_FILE": environment_file_path,
            "FASTRTPS_DEFAULT_PROFILES_FILE": profile_path,
        }
        video_path = write_video(tmp_path / "red.mp4", make_frames("red"))
        images = probe.collect_messages(Image, "image")
        environment = peer_variables | {"ROS_LOCALHOST_ONLY": 1, "CEFHRI_SOURCE": video_path}
        camera_process = probe.start_node("camera", environment=environment)
        probe.wait_until(lambda: images)
        assert get_bound_udp_addresses(camera_process.pid) == {"127.0.0.1"}
        with pytest.raises(BlockingIOError):
            peer_socket.recv(1, socket.MSG_DONTWAIT)
    probe.wait_for_log("camera", f"ignore {', '.join(peer_variables)}.")


@pytest.fixture
def set_middleware(monkeypatch):
    """A function that replaces the environment, and the identifier of the middleware."""

    def replace_middleware(identifier, **variables):
        monkeypatch.setattr(network, "get_rmw_implementation_identifier", lambda: identifier)
        monkeypatch.setattr(os, "environ", variables)

    return replace_middleware


@pytest.mark.parametrize("distribution", ["humble", "jazzy", "kilted"])
@pytest.mark.parametrize("identifier", ["rmw_zenoh_cpp", "rmw_connextdds", "rmw_gurumdds_cpp"])
def test_a_middleware_that_cannot_be_restricted_is_refused(set_middleware, identifier, distribution):
    set_middleware(identifier, ROS_DISTRO=distribution)
    with pytest.raises(ConfigError, match=f"{identifier} .*RMW_IMPLEMENTATION.*subnet"):
        network.restrict_to_localhost()


@pytest.mark.parametrize(
    ("distribution", "expected_uri", "expected_localhost_only"),
    [("humble", None, "1"), ("jazzy", network.LOOPBACK_CYCLONE_CONFIG, None)],
)
def test_cyclone_dds_gets_the_loopback_interface_instead_of_the_users_config(
    set_middleware, distribution, expected_uri, expected_localhost_only
):
    set_middleware("rmw_cyclonedds_cpp", ROS_DISTRO=distribution, CYCLONEDDS_URI="file://site.xml")
    assert network.restrict_to_localhost() == ["CYCLONEDDS_URI"]
    assert os.environ.get("CYCLONEDDS_URI") == expected_uri
    assert os.environ.get("ROS_LOCALHOST_ONLY") == expected_localhost_only


@pytest.mark.parametrize("configure_network", [network.restrict_to_localhost, network.enable_large_frames])
@pytest.mark.parametrize(
    ("distribution", "has_fast_dds_2"),
    [
        ("", True),
        ("humble", True),
        ("jazzy", True),
        ("kilted", False),
        ("lyrical", False),
        ("rolling", False),
    ],
)
def test_the_deprecated_profile_variable_is_set_only_for_fast_dds_2(
    set_middleware, configure_network, distribution, has_fast_dds_2
):
    set_middleware("rmw_fastrtps_cpp", ROS_DISTRO=distribution)
    configure_network()
    assert "FASTDDS_DEFAULT_PROFILES_FILE" in os.environ
    assert ("FASTRTPS_DEFAULT_PROFILES_FILE" in os.environ) == has_fast_dds_2
