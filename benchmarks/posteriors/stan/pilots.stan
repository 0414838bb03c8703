data {
  int N, n_groups, n_scenarios;
  array[N] int group_id, scenario_id;
  vector[N] y;
}
parameters {
  real mu_a, mu_b;
  real<lower=0, upper=100> sigma_a, sigma_b, sigma_y;
  vector[n_groups] a;
  vector[n_scenarios] b;
}
model {
  [mu_a, mu_b] ~ std_normal();
  a ~ normal(10 * mu_a, sigma_a);
  b ~ normal(10 * mu_b, sigma_b);
  y ~ normal(a[group_id] + b[scenario_id], sigma_y);
}
