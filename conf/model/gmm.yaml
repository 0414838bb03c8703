_target_: bbvi.models.GaussianMixture
components: 3
covariance: null # full (default), tied, diagonal or spherical
prior: null # on the weights: dirichlet (default) or dirichlet_process
concentration: null
prior_variance: null
example:
  path: penguins.csv
  columns: [bill_length_mm, bill_depth_mm, flipper_length_mm, body_mass_g]
