"""Sizes, counts, intervals and names that the coordinator and its clients must agree on."""

LOOPBACK_HOST = "127.0.0.1"

# Each side repeats its state at this interval.
HEARTBEAT_INTERVAL_S = 2.0
# A peer that has sent nothing for this long counts as offline.
OFFLINE_TIMEOUT_S = 60.0

# The smallest packet limit among common brokers is 128 KB.
MAX_MESSAGE_BYTES = 120_000
# The part of a blob that one chunk message carries.
CHUNK_BYTES = 112 * 1024
MAX_STATUS_BYTES = 32_000
# A server message holds the labels twice: in the served version and in the task.
MAX_LABELS_BYTES = 55_000
MAX_TEXT_LENGTH = 1000

MAX_CLIP_COUNT = 1_000_000
# With fewer clips, a client's summed statistics come too close to the features of single clips.
MIN_CLIP_COUNT = 10

# Plant and cell names are parts of MQTT topics, ROS namespaces and paths.
NAME_PATTERN = r"^[A-Za-z][A-Za-z0-9_-]{0,63}$"
