"""Losses, matching, augmentation and the training loop."""
