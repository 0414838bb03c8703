"""The ways of maximising the ELBO."""
