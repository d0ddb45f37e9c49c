"""Reads any detector's result files as `Detections` for the images of a labelled dataset.

Each format's reader returns what a file states, as a `Table`. `reading` finds the files, and matches their images and
classes to the dataset's.
"""

from .classes import Renaming, parse_class_map
from .reading import are_upright, read_results

__all__ = ["Renaming", "are_upright", "parse_class_map", "read_results"]
