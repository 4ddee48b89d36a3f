"""The plant's certificate authority, keys and certificates."""
