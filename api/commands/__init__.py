"""One module per command: `configure` declares its options and `run` calls the library.

Each imports what it needs inside `run`, so that `diffdet --help` is instant.
"""
