"""Labelled datasets.

`dataset` asks each reader whether a path is its own. A format's reader only reports what its file states, as
`Annotation`s; `annotation` holds those statements against each other and the image, and makes the `Sample`.
"""

from .dataset import read_dataset
from .sample import Sample, choose_classes, class_key

__all__ = ["Sample", "choose_classes", "class_key", "read_dataset"]
