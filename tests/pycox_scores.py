"""pycox's own evaluator, as the reference for ours."""

from pycox_dha._pycox import pycox


def uncompiled_evaluator(monkeypatch):
    """Return the class, with its loops left to Python: compiling them takes far longer."""
    for module in (pycox.evaluation.concordance, pycox.evaluation.ipcw, pycox.evaluation.admin):
        for name, function in list(vars(module).items()):
            if hasattr(function, "py_func"):
                monkeypatch.setattr(module, name, function.py_func)
    return pycox.evaluation.EvalSurv
