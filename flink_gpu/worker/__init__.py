"""The device worker and its pool: protocol, ring and sessions."""
