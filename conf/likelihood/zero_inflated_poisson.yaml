name: zero_inflated_poisson
