"""Recognition on videos and live cameras, and clip recording."""
