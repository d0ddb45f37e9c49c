"""Reading images, video and labels, and writing and drawing results."""

ENCODINGS = ("linear", "power", "decibels")
"""What the samples of an image with more than 8 bits may measure.

Radar amplitude, radiance and temperature are linear.
"""
