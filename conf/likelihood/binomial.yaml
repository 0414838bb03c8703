name: binomial
