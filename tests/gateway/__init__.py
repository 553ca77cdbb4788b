"""The gateway in front of our own pods."""
