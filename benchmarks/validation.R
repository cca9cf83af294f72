# Rscript validation.R rows.csv TIME...: replaces the rows with riskRegression's scores of them.
suppressMessages({library(riskRegression); library(prodlim); library(survival); library(data.table)})
setDTthreads(1)
arguments <- commandArgs(TRUE)
rows <- fread(arguments[1])
times <- as.numeric(arguments[-1])
risks <- sapply(c("true", "rival"), simplify = FALSE, function(name) {
  as.matrix(rows[, paste0(name, seq_along(times) - 1), with = FALSE])
})
rows <- rows[, .(duration, event)]
run <- function() Score(risks, Hist(duration, event) ~ 1, rows, times = times, cause = 1, summary = "ipa")
seconds <- min(replicate(2, sum(system.time(scores <<- run())[1:2])))
paired <- function(part, metric, column) merge(
  part$score[, .(model, time = times, metric, value = get(column))],
  part$contrasts[reference == "true", .(model, time = times, difference_se = se)],
  all.x = TRUE
)
table <- rbind(
  paired(scores$AUC, "auc", "AUC"),
  paired(scores$Brier, "brier", "Brier"),
  paired(scores$Brier, "ipa", "IPA")[, difference_se := NA]
)
fwrite(table[, seconds := seconds], arguments[1])
