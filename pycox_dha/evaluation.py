"""Score, calibrate and compare survival models from this package and from its hosts.

Results are tidy DataFrames, which `pycox_dha.plotting` can draw.
"""

from pycox_dha._report import report
from pycox_dha._scoring._calibration import calibration
from pycox_dha._scoring._comparison import compare
from pycox_dha._scoring._net_benefit import net_benefit
from pycox_dha._scoring._recalibration import recalibrate
from pycox_dha._scoring._risk_groups import compare_risk_groups
from pycox_dha._scoring._score import score
from pycox_dha._scoring._summary import summarize

__all__ = [
    "calibration",
    "compare",
    "compare_risk_groups",
    "net_benefit",
    "recalibrate",
    "report",
    "score",
    "summarize",
]
