# Times one R peer on the data sets that peers.py wrote to a folder, and writes back its fitted shares.
# Usage: Rscript peers.R PACKAGE FOLDER SETS N P D
source("timing.R")
given <- commandArgs(TRUE)
suppressMessages(library(given[1], character.only = TRUE))
size <- as.list(setNames(as.integer(given[3:6]), c("sets", "n", "p", "D")))
read <- function(name, columns) {
  values <- readBin(file.path(given[2], name), "double", size$sets * size$n * columns)
  lapply(split(values, rep(seq_len(size$sets), each = size$n * columns)), matrix, nrow = size$n, byrow = TRUE)
}
x <- read("x.bin", size$p)
y <- read("y.bin", size$D)
if (given[1] == "glmnet") {
  if (size$p == 1) x <- lapply(x, cbind, 0) # glmnet needs two columns
  fit <- function(y, x) glmnet(x, y, family = "multinomial", lambda = strengths)
  shares <- function(fitted, x) predict(fitted, x, type = "response")[, , length(strengths)]
  # glmnet diverges on some tables from a cold start. There it gets the first warm start that reaches the optimum.
  starts <- list(0, c(0.003, 0), c(0.01, 0), c(0.001, 0), c(0.03, 0))
  reached <- NULL
  for (strengths in starts) {
    trial <- try(suppressWarnings(fit(y[[1]], x[[1]])), silent = TRUE)
    reached <- c(reached, if (is.list(trial) && trial$jerr == 0) min(deviance(trial)) else Inf)
  }
  strengths <- starts[[which(reached <= 1.0001 * min(reached))[1]]]
  precision <- function(fitted) NA_real_
} else {
  fit <- function(y, x) {
    data <- data.frame(x)
    model <- as.formula(paste("y ~", paste(names(data), collapse = " + "), "| 1"))
    data$y <- DR_data(y)
    do.call(DirichReg, list(model, quote(data), model = "alternative"))
  }
  shares <- function(fitted, x) fitted(fitted)
  precision <- function(fitted) fitted$fitted.values$phi[1]
}
run <- timed(function() Map(fit, y, x))
fits <- run$result
writeBin(unlist(Map(function(f, x) as.vector(t(shares(f, x))), fits, x), use.names = FALSE), file.path(given[2], "m.bin"))
cat(run$seconds, precision(fits[[1]]), as.character(packageVersion(given[1])))
