# Times one R model, with its errors, on the table that peers.py wrote to a folder. Prints seconds, objective, version.
# Usage: Rscript models.R PACKAGE FOLDER [FORMULA CLUSTER]
given <- commandArgs(TRUE)
suppressMessages(library(given[1], character.only = TRUE))
data <- read.csv(file.path(given[2], "data.csv"), stringsAsFactors = TRUE)
y <- as.matrix(data[grep("^y[0-9]", names(data))])
x <- as.matrix(data[grep("^x[0-9]", names(data))])
# Each model has one or more ways to fit it, of which the fastest counts.
model <- switch(given[1],
  stats = {
    clr <- log(y) - rowMeans(log(y))
    list(
      ways = list(function() summary(lm(clr ~ x))),
      objective = function(fit) sum(sapply(fit, function(part) sum(part$residuals^2)))
    )
  },
  fixest = list(
    ways = lapply(unique(c(1, parallel::detectCores())), function(threads) {
      function() fepois(as.formula(given[3]), data, cluster = given[4], nthreads = threads, notes = FALSE)
    }),
    objective = function(fit) deviance(fit) / 2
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
  glmnet = list(
    ways = list(function() cv.glmnet(log(x), y, foldid = seq_len(nrow(x)) %% 10 + 1)),
    objective = function(fit) NaN
  )
)
seconds <- Inf
for (way in model$ways) {
  times <- NULL
  while (length(times) < 2 && sum(times) < 20 || sum(times) < 2) {
    start <- Sys.time()
    fit <- suppressWarnings(way())
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  seconds <- min(seconds, median(if (length(times) > 1) times[-1] else times))
}
cat("\n", seconds, format(model$objective(fit), digits = 15), as.character(packageVersion(given[1])))
