"""The model as a run trains it. `build.py` applies the other modules, in order."""
