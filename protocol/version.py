"""The versions that two ends of a link compare."""

RELEASE = "0.2.0"

# Raise this with any change to a frame or a record that travels.
PROTOCOL = 2
