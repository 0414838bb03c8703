"""``posterior.nc``: draws, observations and pointwise log likelihood in ArviZ's layout."""
