"""Every limit that decides a verdict, or what is spent on reaching one.

An error is in half-widths w of the central 68% interval, which are sds for a normal. From n effective draws
a median has a standard error of 1.25 w / √n. `benchmarks/verdicts` measures how well the limits work.
"""

# What a reliable fit must meet.
MOST_ERROR = 0.2  # against a reference, whose own noise must not carry an error of 0.3 below it
LEAST_ESS = 250  # an error of 0.3 is then nearly four standard errors
LEAST_ESS_A_CHAIN = 2  # with fewer a chain still remembers its start, however many chains there are
MOST_R_HAT = 1.03  # superchains then differ by a quarter of an sd; chance gives less from `LEAST_ESS`
MOST_DRIFT = 0.05  # sds between the chains' halves, beyond noise; slow chains have further to go than that
MOST_DIVERGENT = 0.02  # of trajectories; more mark a region that the chains cannot enter
MOST_KHAT = 0.7  # above it weighted estimates converge too slowly to use (Vehtari et al. 2024)
EVEN_EFFICIENCY = 0.9  # weights this even move nothing far, and their k̂ describes only noise
LEAST_JUDGED = 0.02  # a mode with less of the mass cannot move a quantile far, however poor its draws

# What marks a mean and sd.
HEAVY_TAIL = 0.5  # of the variance, in one draw of a hundred: a t with 3 degrees of freedom is at the edge

# When weights need no chains. A narrow q has a low k̂ for what it never sees, so these are stricter.
SAFE_KHAT = 0.5  # below it the weights have a variance
SAFE_EFFICIENCY = 0.25  # below it a few thousand draws no longer give the ESS that chains aim at
SAFE_SHIFT = 0.15  # of any element by the weights; one that they move further, they may not move far enough
MOST_UNSEEN = 0.06  # of the variance beyond q's reach, which leaves an sd 3% short

# When draws that chains may not replace are not worth checking.
HOPELESS_VARIANCE = 1.0  # of the log ratios, for each latent: as if each one's mean were a whole sd off

# When chains stop. `effort` multiplies the draws and the budgets, which are in `Target.cost`'s seconds.
AIMED_ESS = 1000  # of the median element, and half as many of the worst: errors then stay within 0.15 to 0.2
AIMED_ESS_A_CHAIN = 6  # cheap models run many chains, each of which should forget its start several times
BUDGET = 15.0  # to become reliable
OVERTIME = 4.0  # times that, for chains whose ESS so far shows that it will be enough
POLISHING_BUDGET = 1.5  # to go on from there towards the aims
CHECKING_BUDGET = 2.0  # where they may not replace the draws
WEIGHING_BUDGET = 1.0  # for q's first draws
MOST_GRADIENTS = 4000  # chains that have not mixed by then seldom do, however cheap the model
