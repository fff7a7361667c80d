# cv.glmnet at its default tolerance, on the data, strengths and folds that lasso.py wrote to a folder.
# Usage: Rscript lasso.R FOLDER
source("timing.R")
suppressMessages({
  library(glmnet)
  library(jsonlite)
})
folder <- commandArgs(TRUE)[1]
task <- fromJSON(file.path(folder, "task.json"))
read <- function(name, columns) {
  matrix(readBin(file.path(folder, name), "double", task$n * columns), task$n, byrow = TRUE)
}
x <- read("x.bin", task$p)
y <- read("y.bin", task$D)
run <- timed(function() {
  cv.glmnet(
    x, y,
    family = "multinomial", lambda = task$strengths, foldid = task$folds,
    type.multinomial = if (task$grouped) "grouped" else "ungrouped"
  )
})
fit <- run$result$glmnet.fit
writeBin(unlist(lapply(coef(fit), function(part) as.vector(as.matrix(part)))), file.path(folder, "coef.bin"))
result <- list(
  seconds = run$seconds, strengths = length(fit$lambda), version = as.character(packageVersion("glmnet"))
)
write_json(result, file.path(folder, "result.json"), auto_unbox = TRUE, digits = NA)
