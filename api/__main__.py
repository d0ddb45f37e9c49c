"""Lets `python -m diffdet` run the command."""

import sys

from .cli import main

sys.exit(main())
