"""What `diffdet doctor` and `diffdet verify` check: the installation, and a bundle on each back end."""
