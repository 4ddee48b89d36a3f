"""Chunked downloads over a connection that loses, corrupts, duplicates and reorders messages."""

import random

import pytest

from fl_coordinator.errors import ProtocolError
from fl_coordinator.protocol.limits import CHUNK_BYTES
from fl_coordinator.protocol.messages import BlobReference
from fl_coordinator.protocol.transfer import ChunkRequest, Download, encode_chunks


def serve_request(encoded_request, blob, data, chunk_bytes=CHUNK_BYTES):
    """Return the chunks with which a sender that holds `data` as `blob` answers a request."""
    return list(encode_chunks(ChunkRequest.decode(encoded_request), {blob.sha256: data}, chunk_bytes))


@pytest.mark.parametrize("seed", range(10))
def test_download_survives_loss_corruption_duplication_and_reordering(seed, tmp_path):
    rng = random.Random(seed)
    data = rng.randbytes(rng.choice([1, CHUNK_BYTES, 20 * CHUNK_BYTES + 7]))
    blob = BlobReference.from_bytes(data)
    in_flight = []
    download = Download(
        blob, tmp_path / "blob", lambda request: in_flight.extend(serve_request(request, blob, data))
    )
    for now_s in range(500):
        download.tick(now_s)
        # Sampling with replacement drops, duplicates and reorders chunks.
        delivered_chunks = rng.choices(in_flight, k=len(in_flight))
        in_flight.clear()
        for chunk in delivered_chunks:
            assert len(chunk) < 128_000
            if rng.random() < 0.2:
                corrupted_chunk = bytearray(chunk)
                corrupted_chunk[rng.randrange(len(chunk))] ^= 1
                with pytest.raises(ProtocolError, match="damaged"):
                    download.receive_chunk(bytes(corrupted_chunk), now_s)
            else:
                download.receive_chunk(chunk, now_s)
    assert download.read_if_complete() == data


def test_resumed_download_requests_only_the_missing_chunks(tmp_path):
    data = random.Random(0).randbytes(5 * CHUNK_BYTES)
    blob = BlobReference.from_bytes(data)
    requests = []
    interrupted_download = Download(blob, tmp_path / "blob", requests.append)
    interrupted_download.tick(0)
    for chunk in serve_request(requests.pop(), blob, data)[::2]:
        interrupted_download.receive_chunk(chunk, 0)
    requests.clear()
    Download(blob, tmp_path / "blob", requests.append).tick(0)
    assert [ChunkRequest.decode(request).chunk_indices for request in requests] == [(1, 3)]


def test_checksum_mismatch_is_retried_once_and_then_raises(tmp_path):
    blob = BlobReference.from_bytes(b"right")

    def send_wrong_content(request):
        (chunk,) = serve_request(request, blob, b"wrong")
        download.receive_chunk(chunk, 0)

    download = Download(blob, tmp_path / "blob", send_wrong_content)
    download.tick(0)
    assert download.read_if_complete() is None
    download.tick(0)
    with pytest.raises(ProtocolError, match="checksum"):
        download.read_if_complete()


def test_chunk_size_is_configurable_and_must_match_the_senders(tmp_path):
    data = bytes(range(10))
    blob = BlobReference.from_bytes(data)
    requests = []
    download = Download(blob, tmp_path / "blob", requests.append, chunk_bytes=4)
    download.tick(0)
    with pytest.raises(ProtocolError, match="10 bytes, expected 4"):
        download.receive_chunk(serve_request(requests[0], blob, data)[0], 0)
    chunks = serve_request(requests[0], blob, data, chunk_bytes=4)
    for chunk in chunks:
        download.receive_chunk(chunk, 0)
    assert len(chunks) == 3
    assert download.read_if_complete() == data
