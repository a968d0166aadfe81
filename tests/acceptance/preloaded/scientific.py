"""Fits models with NumPy, SciPy, pandas and scikit-learn."""

import os
import random

import numpy as np
import pandas as pd
from report import report
from scipy import linalg, stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split


def work():
    table = pd.DataFrame(np.random.rand(60, 3)).sample(50)
    noisy = table.sum(axis=1) + stats.norm.rvs(size=50)
    x, test, y, _ = train_test_split(table, noisy)
    forest = RandomForestRegressor(5, n_jobs=2).fit(x, y)
    return [round(forest.predict(test).sum(), 9), linalg.lstsq(x, y)[0].sum(), random.random()]


unseeded = [*work(), np.random.default_rng().random()]
np.random.seed(int(os.environ["RANK"]))
random.seed(7)
report(work(), unseeded)
