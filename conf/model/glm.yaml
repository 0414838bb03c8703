_target_: bbvi.models.GLM
formula: null # such as y ~ x + (x | g), in place of the next three
target: null # the column to predict
features: null # all the other columns
groups: null # columns whose levels each get an intercept
exposure: null # a column whose log is added to the predictor
trials: null # the column of trials, for likelihood=binomial
weights: null # a column of frequency weights
censored: null # a column that is 1 where the target is only a lower bound
categorical: null # features whose numbers are codes
reference: null # first levels, such as {sex: male}
priors: null # in the data's units, such as coef[x] ~ Normal(0, 1); sigma ~ HalfNormal(5)

# Scales of the priors, on standardised features. Left at null, they give way to strong data.
intercept_prior: null # 5
coef_prior: null # 2.5
group_sd_prior: null # 2.5
sigma_prior: null # 2.5, for likelihood=normal, student_t or lognormal
concentration_prior: null # 2.0, for the likelihoods that have a concentration

example:
  path: penguins.csv
  target: body_mass_g
  columns: [body_mass_g, bill_length_mm, bill_depth_mm, flipper_length_mm, species, sex]
