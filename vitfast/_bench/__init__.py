"""Racing vitfast against its peers, for `vitfast bench`."""

from vitfast._bench.inputs import Sample
from vitfast._bench.loading import load_model
from vitfast._bench.measure import duration
from vitfast._bench.own_model import Race, race_model
from vitfast._bench.quick import Setting, measure_rows
