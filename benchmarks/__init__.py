"""Latency and accuracy."""
