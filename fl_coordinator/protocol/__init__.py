"""The wire messages, their topics and limits, and chunked transfer of tensors."""
