"""Score, calibrate and compare survival models from this package and from its hosts.

Every function returns a tidy DataFrame, which `pycox_dha.plotting` can draw.
"""

from pycox_dha.evaluation._calibration import calibration
from pycox_dha.evaluation._comparison import compare, compare_risk_groups
from pycox_dha.evaluation._net_benefit import net_benefit
from pycox_dha.evaluation._score import score
from pycox_dha.evaluation._summary import summarize

__all__ = ["calibration", "compare", "compare_risk_groups", "net_benefit", "score", "summarize"]
