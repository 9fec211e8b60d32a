"""One lane of the endurance run, which `tests/keeper/test_endurance.py` starts several of."""
