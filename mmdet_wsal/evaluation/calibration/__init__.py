"""Temperature scaling and threshold selection from image-level labels."""
