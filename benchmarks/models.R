# Times one R model, with its errors, on the table that peers.py wrote to a folder. Prints seconds, objective, version.
# Usage: Rscript models.R PACKAGE FOLDER MODEL [FORMULA CLUSTER|METHOD]
source("timing.R")
given <- commandArgs(TRUE)
suppressMessages(library(given[1], character.only = TRUE))
columns <- readLines(file.path(given[2], "columns.txt"))
file <- file.path(given[2], "data.bin")
data <- as.data.frame(matrix(readBin(file, "double", file.size(file) / 8), ncol = length(columns), byrow = TRUE))
data[] <- lapply(data, function(column) if (all(column == round(column))) as.integer(column) else column)
names(data) <- columns
y <- as.matrix(data[grep("^y[0-9]", columns)])
x <- as.matrix(data[grep("^x[0-9]", columns)])
family <- switch(paste(given[5]), logistic = "binomial", poisson = "poisson", cox = "cox", "gaussian")
threaded <- function(estimator) {
  lapply(unique(c(1, parallel::detectCores())), function(threads) {
    function() estimator(as.formula(given[4]), data, cluster = given[5], nthreads = threads, notes = FALSE)
  })
}
# Each model has one or more ways to fit it, of which the fastest counts.
model <- switch(given[3],
  lm = {
    clr <- log(y) - rowMeans(log(y))
    list(
      ways = list(function() summary(lm(clr ~ x))),
      objective = function(fit) sum(sapply(fit, function(part) sum(part$residuals^2)))
    )
  },
  fepois = list(ways = threaded(fepois), objective = function(fit) deviance(fit) / 2),
  feols = list(
    ways = threaded(feols),
    objective = function(fit) {
      if (inherits(fit, "fixest")) return(deviance(fit))
      ratios <- cbind(0, sapply(as.list(fit), resid)) # several outcomes are log-ratios to a first part
      sum((ratios - rowMeans(ratios))^2)
    }
  ),
  feglm = list(
    ways = lapply(unique(c(1, parallel::detectCores())), function(threads) {
      function() feglm(as.formula(given[4]), data, family, vcov = "hetero", nthreads = threads)
    }),
    objective = function(fit) deviance(fit) / 2
  ),
  coxph = list(
    ways = list(function() coxph(as.formula(given[4]), data, robust = TRUE)),
    objective = function(fit) -fit$loglik[2]
  ),
  MGLM = list(
    ways = list(function() MGLMreg.fit(y, X = cbind(1, x), dist = "DM")),
    objective = function(fit) -fit@logL
  ),
  compositions = list(
    ways = list(function() {
      parts <- acomp(y)
      list(center = mean(parts), variation = variation(parts), components = princomp(parts))
    }),
    objective = function(found) sum(found$variation) / (2 * ncol(y))
  ),
  lrEM = { # x holds the true amounts, and a censored part's limit is its median
    limits <- apply(x, 2, median) * (colSums(y == 0) > 0)
    list(
      ways = list(function() lrEM(as.data.frame(y), label = 0, dl = limits, suppress.print = TRUE)),
      objective = function(filled) mean(log(as.matrix(filled) / x)[y == 0]^2)
    )
  },
  cv.glmnet = list(
    ways = list(function() {
      if (!is.na(given[4])) y <- eval(str2lang(given[4]), c(data, Surv = survival::Surv))
      cv.glmnet(log(x), y, family = family, foldid = seq_len(nrow(x)) %% 10 + 1)
    }),
    objective = function(fit) NaN
  )
)
runs <- lapply(model$ways, timed)
objective <- format(model$objective(runs[[1]]$result), digits = 15)
cat("\n", min(sapply(runs, `[[`, "seconds")), objective, as.character(packageVersion(given[1])))
