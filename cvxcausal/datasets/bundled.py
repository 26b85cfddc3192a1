"""Real data that ship with the package."""

from importlib.resources import files

import pandas as pd


def nhefs() -> pd.DataFrame:
    """Load NHEFS: does quitting smoking change body weight?

    Returns
    -------
    DataFrame
        1,566 smokers seen in 1971 and again in 1982. ``qsmk`` is the treatment (quit in between),
        and ``wt82_71`` (kg gained) and ``death`` are outcomes. Measured in 1971: ``sex``, ``race``,
        ``age``, ``smokeintensity``, ``smokeyrs``, ``wt71``, the integer-coded factors
        ``education``, ``exercise`` and ``active``, and, with missing values, ``income`` and
        ``cholesterol``. ``smkintensity82_71`` is the change in cigarettes a day.

    Notes
    -----
    The NHANES I Epidemiologic Follow-up Study is the work of the CDC. This extract is the one in
    Hernán and Robins, *Causal Inference: What If*, taken from ``nhefs_complete`` in Nick
    Huntington-Klein's ``causaldata`` 0.1.5 (MIT licence).
    """
    with files(__package__).joinpath("nhefs.csv").open("rb") as file:
        return pd.read_csv(file)
