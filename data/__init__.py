"""Images, label files, result files and drawing."""

ENCODINGS = ("linear", "power", "decibels")
"""What a deep image's samples may stand for. Radar amplitude, radiance and temperature are linear."""
