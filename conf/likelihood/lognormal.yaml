name: lognormal
