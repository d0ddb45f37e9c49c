"""Labelled datasets, in the formats of DOTA, DIOR-R, HRSC2016, roLabelImg, YOLO and COCO."""

from .dataset import read_dataset
from .sample import Sample, choose_classes, class_key

__all__ = ["Sample", "choose_classes", "class_key", "read_dataset"]
