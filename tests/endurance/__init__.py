"""One lane of the endurance run, which `tests/test_endurance.py` starts several of."""
