"""The runtimes that execute the backbone and the head."""
