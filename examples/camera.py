"""A camera loop with a deadline for each frame: python camera.py [camera:0 | FILE] [MILLISECONDS]"""

import sys
import time

from diffdet import Detector, Video

source = sys.argv[1] if len(sys.argv) > 1 else "camera:0"
budget = float(sys.argv[2] if len(sys.argv) > 2 else 33) / 1000

with Detector() as detector, Video(source) as video:
    for number, frame in enumerate(video):
        start = last = time.monotonic()
        for step, found in enumerate(detector.steps(frame, steps=4), 1):  # noqa: B007  the last of each is used below
            now = time.monotonic()
            if now + (now - last) > start + budget:  # another step would be late
                break
            last = now
        print(f"frame {number}, after step {step}:", *found.names)
