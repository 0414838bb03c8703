data {
  int N, N_edges;
  array[N_edges] int node1, node2;
  array[N] int y;
  vector[N] E;
  real scaling_factor;
}
transformed data {
  vector[N] log_exposure = log(E);
}
parameters {
  real beta0;
  real<lower=0> sigma;
  real<lower=0, upper=1> rho;
  vector[N] theta, phi;
}
model {
  [beta0, sigma] ~ std_normal();
  rho ~ beta(0.5, 0.5);
  theta ~ std_normal();
  target += -dot_self(phi[node1] - phi[node2]) / 2;
  sum(phi) ~ normal(0, 0.001 * N);
  y ~ poisson_log(log_exposure + beta0 + sigma * sqrt(1 - rho) * theta + sigma * sqrt(rho / scaling_factor) * phi);
}
