"""The parts of `test_mixed_model.py`."""
