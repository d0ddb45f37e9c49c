"""Reads labelled datasets.

`dataset` chooses the reader for a path. Each format's reader returns what its file states about each object, as an
`Annotation`. `annotation` checks those against each other and against the image, and builds the image's `Sample`.
"""

from .dataset import read_dataset
from .sample import Sample, choose_classes, class_key

__all__ = ["Sample", "choose_classes", "class_key", "read_dataset"]
