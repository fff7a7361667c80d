# Writes outcomes.json: what glm, fixest and survival make of the bundled nhanes table. Run it in this folder.
library(fixest)
library(survival)
d <- read.csv("../../jaxcoda/datasets/nhanes.csv")[1:300, ]
d$years <- ceiling(d$months / 12)
d$entry <- floor(d$age)
d$w <- d$weight / mean(d$weight)
d$site <- d$stratum * 2 + d$psu
d$pair <- (seq_len(300) - 1) %/% 2
d$hours <- d$sitting / 60
at <- data.frame(hours = c(7, 11), diabetes = c(0, 1), gender = c("Female", "Male"))
slopes <- function(fit, ...) c(list(coef = unname(coef(fit)[c("hours", "diabetes")]), se = unname(sqrt(diag(vcov(fit)))[c("hours", "diabetes")])), list(...))
exact <- glm.control(1e-13)
logistic <- glm(dead ~ hours + diabetes, binomial, d, control = exact)
poisson <- glm(dead ~ hours + diabetes + offset(log(months)), poisson, d, control = exact)
late <- Surv(entry, entry + years, dead) ~ hours + diabetes + strata(gender)
cox <- coxph(late, d)
curves <- summary(survfit(cox, at, conf.type = "log-log"), times = c(75, 85))
jsonlite::write_json(list(
  logistic = slopes(logistic, llf = as.numeric(logLik(logistic)), concordance = concordance(logistic)$concordance),
  poisson = slopes(poisson, llf = as.numeric(logLik(poisson)), rsquared = 1 - poisson$deviance / poisson$null.deviance),
  cox = slopes(cox, llf = cox$loglik[2], concordance = concordance(cox)$concordance),
  weighted = slopes(fit <- coxph(late, d, weights = w, cluster = site), concordance = concordance(fit)$concordance),
  absorbed_logistic = slopes(feglm(dead ~ hours + diabetes + gender | site, d, "binomial", vcov = "hetero", ssc = ssc(FALSE, G.adj = FALSE), glm.tol = 1e-12)),
  absorbed_poisson = slopes(fepois(dead ~ hours + diabetes | site, d, offset = ~ log(months), cluster = ~site, ssc = ssc(FALSE, G.adj = FALSE), glm.tol = 1e-12)),
  pairs = list(coef = unname(coef(clogit(dead ~ hours + diabetes + strata(pair), d)))),
  curves = list(estimate = curves$surv, std_error = curves$std.err),
  hazards = unname(cox.zph(cox)$table[, "chisq"]),
  martingale = unname(resid(cox)[1:5])
), "outcomes.json", digits = NA, auto_unbox = TRUE, pretty = TRUE)
