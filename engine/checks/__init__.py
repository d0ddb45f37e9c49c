"""Checks that a back end computes what FP32 does, by its tensors, by its detections and on a recorded probe."""
