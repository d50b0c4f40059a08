import pytest

import trainmap as tm
from trainmap.functors.sources.euxfel.xgm import own_pulses_key

SHARED = ["data.intensityTD", "data.intensitySa1TD", "data.intensitySa3TD"]


@pytest.mark.parametrize(
    ("xgm", "keys", "others", "expected"),
    [
        ("SA1_XTD2_XGM", SHARED[:1], ["SCS_A"], "data.intensityTD"),
        ("SA1_XTD2_XGM", SHARED, ["SPB_A", "SA3_B"], "data.intensitySa1TD"),
        ("SA1_XTD2_XGM", SHARED, ["SQS_A"], "data.intensitySa3TD"),
        ("SA3_XTD10_XGM", SHARED, [], "data.intensitySa3TD"),
        ("SPB_XTD9_XGM", SHARED, [], "data.intensitySa1TD"),
        ("SA2_XTD1_XGM", SHARED, ["MID_A"], "data.intensityTD"),
    ],
)
def test_the_instrument_decides(xgm, keys, others, expected):
    assert own_pulses_key(xgm, keys, others) == expected


@pytest.mark.parametrize(
    ("keys", "others"), [(SHARED, ["SPB_A", "SCS_A"]), (SHARED[:2], ["SCS_A"])]
)
def test_an_unclear_beamline_is_refused(keys, others):
    with pytest.raises(tm.DataError, match="Name one of data.intensitySa1TD"):
        own_pulses_key("SA1_XTD2_XGM", keys, others)
