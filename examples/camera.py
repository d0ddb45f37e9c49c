"""A camera loop with a deadline for each frame: python camera.py [camera:0 | rtsp://... | FILE] [MILLISECONDS]"""

import sys

from diffdet import Detector, Video

source = sys.argv[1] if len(sys.argv) > 1 else "camera:0"
deadline_ms = float(sys.argv[2]) if len(sys.argv) > 2 else 33

with Detector() as detector, Video(source) as video:
    # With tracker=diffdet.Tracker(), the detections also have ids.
    for result in detector.watch(video, deadline_ms=deadline_ms, steps=4):
        print(f"frame {result.frame.number}, after step {result.steps}:", *result.detections.names)
print(f"{video.dropped} frames were dropped")
