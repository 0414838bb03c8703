name: negative_binomial
