"""Accuracy against steps, boxes and latency."""
