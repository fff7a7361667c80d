# Writes designs.csv, a simulated survey, and designs.json, what estimatr and survey make of it. Run it in this folder.
library(estimatr)
library(survey)
set.seed(1)
n <- 120
d <- data.frame(stratum = rep(1:8, each = 15), wave = sample(4, n, TRUE), w = round(exp(rnorm(n) * 0.7), 2))
d$psu <- ave(d$stratum, d$stratum, FUN = function(s) sample(rep(1:(2 + s[1] %% 3), length.out = 15)))
d$site <- d$stratum * 10 + d$psu
d$pair <- sample(c(rep(1:59, 2), 60, 61))
d$x <- round(rnorm(n) + rnorm(99)[d$site], 2)
d$z <- round(rexp(n), 2)
d$y <- round(d$x / 2 + d$stratum / 3 + rnorm(99)[d$site] + rnorm(n), 2)
write.csv(d, "designs.csv", row.names = FALSE)

slopes <- c("x", "z")
robust <- function(fit) list(se = unname(fit$std.error[slopes]), df = unname(fit$df[slopes]))
surveyed <- function(ids, formula = y ~ x + z, kept = TRUE) {
  design <- svydesign(ids, strata = ~stratum, weights = ~w, data = d, nest = TRUE)[rep_len(kept, n), ]
  list(se = unname(SE(svyglm(formula, design))[slopes]), df = rep(degf(design), 2))
}
jsonlite::write_json(list(
  hc2_weights = robust(lm_robust(y ~ x + z, d, weights = w)),
  hc2_effects = robust(lm_robust(y ~ x + z, d, weights = w, fixed_effects = ~ site + wave)),
  hc2_many_levels = robust(lm_robust(y ~ x + z, d, fixed_effects = ~pair)),
  cr2 = robust(lm_robust(y ~ x + z, d, clusters = site)),
  cr2_weights = robust(lm_robust(y ~ x + z, d, weights = w, clusters = site)),
  cr2_effects = robust(lm_robust(y ~ x + z, d, clusters = site, fixed_effects = ~ site + wave)),
  cr2_both = robust(lm_robust(y ~ x + z + factor(site) + factor(wave), d, weights = w, clusters = site)),
  cr2_many_levels = robust(lm_robust(y ~ x + z, d, clusters = site, fixed_effects = ~pair)),
  survey = surveyed(~psu),
  survey_rows = surveyed(~1),
  survey_subgroup = surveyed(~psu, kept = d$z > 0.5 & d$site != 31),
  survey_many_levels = surveyed(~psu, y ~ x + z + factor(pair))
), "designs.json", digits = 12, pretty = TRUE)
