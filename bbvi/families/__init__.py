"""The families that q is chosen from."""
