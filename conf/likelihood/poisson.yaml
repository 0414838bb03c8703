name: poisson
