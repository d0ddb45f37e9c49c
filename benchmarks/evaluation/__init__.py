"""What `diffdet eval` measures and shows: AP with its intervals, and the mistakes behind it."""
