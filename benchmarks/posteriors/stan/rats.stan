data {
  int N, Npts;
  array[Npts] int rat;
  vector[Npts] x, y;
  real xbar;
}
parameters {
  real mu_alpha, mu_beta;
  real<lower=0> sigma_y, sigma_alpha, sigma_beta;
  vector[N] alpha, beta;
}
model {
  [mu_alpha, mu_beta] ~ normal(0, 100);
  alpha ~ normal(mu_alpha, sigma_alpha);
  beta ~ normal(mu_beta, sigma_beta);
  y ~ normal(alpha[rat] + beta[rat] .* (x - xbar), sigma_y);
}
