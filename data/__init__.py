"""Images, label files, result files and drawing."""
