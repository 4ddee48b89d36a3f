"""Pool-based active learning and pseudo-labelling on clip embeddings. It needs only NumPy."""
