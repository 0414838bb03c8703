name: weibull
