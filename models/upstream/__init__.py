"""Reads the checkpoints of detectron2 and mmengine, without either and without executing anything."""
