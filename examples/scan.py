"""A pump-probe delay curve, normalised by the XGM, from a run with gaps."""

import tempfile

from extra_data import RunDirectory
from extra_data.components import AGIPD1M

import trainmap as tm
from trainmap import kernels

with tempfile.TemporaryDirectory() as folder:
    light = {"rate": 20, "hit_rate": 0, "module_shape": (32, 16)}
    truth = tm.testing.write_run(folder, trains=40, gaps=True, trains_per_file=4, **light)

    run = RunDirectory(folder)
    xgm = run["SA1_XTD2_XGM/XGM/DOOCS:output", "data.intensityTD"]
    motor = run["SPB_LAS_PPL/MOTOR/DELAY", "actualPosition"]
    curve = kernels.scan(AGIPD1M(run), xgm, motor, pattern=["on", "off"])["scan"]

print(curve[["difference", "difference_error", "on_count"]].to_dataframe())
