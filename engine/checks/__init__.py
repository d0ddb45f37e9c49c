"""Whether a back end computes what FP32 does: one comparison of tensors, one of detections, and the probe."""
