name: renyi
alpha: 0.5 # 1 is the ELBO, and 0 is IWAE
