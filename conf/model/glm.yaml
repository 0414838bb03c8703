_target_: bbvi.models.GLM
target: null # the column to predict
features: null # all the other columns
groups: null # columns whose levels each get an intercept
exposure: null # a column whose log is added to the predictor
trials: null # the column of trials, for likelihood=binomial
categorical: null # features whose numbers are codes

# Scales of the priors, on standardised features. Left at null, they give way to strong data.
intercept_prior: null # 5
coef_prior: null # 2.5
group_sd_prior: null # 2.5
sigma_prior: null # 2.5, for likelihood=normal or student_t
concentration_prior: null # 2.0, for likelihood=negative_binomial or gamma

example:
  path: penguins.csv
  target: body_mass_g
  columns: [body_mass_g, bill_length_mm, bill_depth_mm, flipper_length_mm, species, sex]
