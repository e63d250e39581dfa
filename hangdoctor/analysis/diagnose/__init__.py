"""The entry points of the analysis. They run the checks in the order of `order.py`, and give the verdict."""
