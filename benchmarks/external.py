"""Develop on the Rotterdam breast cancer cohort, and validate on the German trial, with a report.

Run `python benchmarks/external.py` in a folder with R's copies of both, which this writes:
`Rscript -e 'for (n in c("rotterdam", "gbsg")) write.csv(getExportedValue("survival", n), paste0(n, ".csv"))'`
"""  # noqa: E501

import pandas as pd

from pycox_dha import DHASurvivalAnalysis, HarmonicCoxSurvivalAnalysis, evaluation

rotterdam, gbsg = pd.read_csv("rotterdam.csv").query("nodes > 0"), pd.read_csv("gbsg.csv")
columns = ["age", "meno", "size", "grade", "nodes", "pgr", "er", "hormon"]
gbsg["size"] = pd.cut(gbsg["size"], [0, 20, 50, 999], labels=["<=20", "20-50", ">50"])
# Recurrence or death, whichever is first. A death counts only while recurrences were looked for.
y = rotterdam["rtime"], rotterdam.eval("recur == 1 or (death == 1 and dtime == rtime)")
models = {"DHA": DHASurvivalAnalysis(random_state=0), "Cox": HarmonicCoxSurvivalAnalysis(gamma=1)}
models = {name: model.fit(rotterdam[columns], y) for name, model in models.items()}
outcome = gbsg["rfstime"], gbsg["status"]
print(evaluation.report(models, gbsg[columns], outcome, "report.html", times=[1095, 1825]))
