data {
  int N;
  vector[N] Y;
  matrix[N, 1] Xs, Xs_sigma;
  matrix[N, 38] Zs_1_1, Zs_sigma_1_1;
}
parameters {
  real Intercept, Intercept_sigma;
  vector[1] bs, bs_sigma;
  real<lower=0> sds_1_1, sds_sigma_1_1;
  vector[38] zs_1_1, zs_sigma_1_1;
}
model {
  Intercept ~ student_t(3, -13, 36);
  Intercept_sigma ~ student_t(3, 0, 10);
  [sds_1_1, sds_sigma_1_1] ~ student_t(3, 0, 36);
  append_row(zs_1_1, zs_sigma_1_1) ~ std_normal();
  Y ~ normal(Intercept + Xs * bs + Zs_1_1 * (sds_1_1 * zs_1_1),
             exp(Intercept_sigma + Xs_sigma * bs_sigma + Zs_sigma_1_1 * (sds_sigma_1_1 * zs_sigma_1_1)));
}
