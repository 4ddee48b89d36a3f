"""Following people through a video: detections, tracks, zones and the choice of framing."""
