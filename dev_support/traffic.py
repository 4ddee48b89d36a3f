"""Recording the messages of a simulated plant, and decoding the tensors that they carry."""

from fl_coordinator.protocol import topics
from fl_coordinator.serialization.tensors import unpack_tensors

# A chunk is a CRC-32, the blob's SHA-256, the chunk's big-endian index, and the data.
_DIGEST_BYTES = slice(4, 36)
_INDEX_BYTES = slice(36, 40)
_DATA_BYTES = slice(40, None)


def record_messages(broker):
    """Return a list that receives every message that is published on the in-memory `broker` from now on."""
    messages = []
    publish = broker.publish

    def record_and_publish(sender, message):
        messages.append(message)
        publish(sender, message)

    broker.publish = record_and_publish
    return messages


def decode_blobs(messages):
    """Reassemble the chunks among `messages`, and return each distinct blob's tensors, in order."""
    chunks_by_digest = {}
    for topic, payload in messages:
        if topics.parse_kind(topic) == topics.CHUNK:
            chunks_by_digest.setdefault(payload[_DIGEST_BYTES], {})[payload[_INDEX_BYTES]] = payload[
                _DATA_BYTES
            ]
    return [
        unpack_tensors(b"".join(chunks[index] for index in sorted(chunks)))
        for chunks in chunks_by_digest.values()
    ]
