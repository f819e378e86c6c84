"""The arithmetic that formulas are written in: one expression serves CPU vectors and CUDA threads."""

from polyops.lanes.elementary import LN2, LOG2E, exp2, log1p
from polyops.lanes.ramp import Ramp
from polyops.lanes.value import (
    Value,
    Values,
    branch,
    concatenate,
    constant,
    fma,
    maximum,
    minimum,
    tree_reduce,
    when,
    where,
)

__all__ = [
    "LN2",
    "LOG2E",
    "Ramp",
    "Value",
    "Values",
    "branch",
    "concatenate",
    "constant",
    "exp2",
    "fma",
    "log1p",
    "maximum",
    "minimum",
    "tree_reduce",
    "when",
    "where",
]
