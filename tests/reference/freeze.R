# Writes r.json from the bundled tables. From the project's root: Rscript tests/reference/freeze.R
suppressMessages({library(DirichletReg); library(sandwich); library(jsonlite)})
lake <- read.csv("jaxcoda/datasets/arctic_lake.csv")
lake$y <- suppressWarnings(DR_data(lake[, c("sand", "silt", "clay")] / rowSums(lake[, c("sand", "silt", "clay")])))
dirichlet <- function(formula) {
  fit <- do.call(DirichReg, list(formula, quote(lake), model = "alternative", base = 1))
  list(llf = as.numeric(logLik(fit)), aic = AIC(fit), coef = unname(fit$coefficients), se = unname(fit$se))
}
uk <- na.omit(read.csv("jaxcoda/datasets/uk_1992.csv", na.strings = ""))
previous <- with(uk, log(cbind(previous_conservative, previous_labour) / previous_libdem))
vote <- with(uk, log(cbind(conservative, labour) / libdem))
pillai <- anova(lm(vote ~ previous + incumbent, uk))
scalar <- lm(labour ~ previous + incumbent, uk)
errors <- function(covariance) unname(sqrt(diag(covariance))[2:3])
write_json(list(
  constant = dirichlet(y ~ log(depth) | 1),
  varying = dirichlet(y ~ log(depth) | log(depth)),
  pillai = list(pillai = pillai$Pillai[1:3], statistic = pillai$`approx F`[1:3], p_value = pillai$`Pr(>F)`[1:3]),
  sum_sq = anova(scalar)$`Sum Sq`[1:2],
  cluster = errors(vcovCL(scalar, uk$county, type = "HC1")),
  newey_west = errors(NeweyWest(scalar, lag = 4, prewhite = FALSE))
), "tests/reference/r.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
