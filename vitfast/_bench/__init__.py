"""Racing vitfast against its peers, for `vitfast bench`."""

from vitfast._bench.measure import duration
from vitfast._bench.own_model import race_model
from vitfast._bench.quick import Setting, measure_rows
