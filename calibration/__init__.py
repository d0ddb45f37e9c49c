"""Reserved for INT8 ranges and Q/DQ placement, which diffdet does not have yet."""
