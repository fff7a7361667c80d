# The result of a call, and the median seconds of its repeats. A call of over three seconds is made only once.
timed <- function(call) {
  times <- NULL
  while (length(times) < 2 && sum(times) < 3 || sum(times[-1]) < 0.5 && length(times) > 1) {
    start <- Sys.time()
    result <- suppressWarnings(call())
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  }
  list(result = result, seconds = median(if (length(times) > 1) times[-1] else times))
}
