"""The runtimes that execute the backbone and the head."""

import os

# ONNX Runtime reads this when it is imported. Otherwise it keeps an identifier of the machine, and starts a thread
# that reports to Microsoft and that crashes a forked child at its exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
