"""Video input: decoding, frame sampling, preprocessing and motion estimation."""
