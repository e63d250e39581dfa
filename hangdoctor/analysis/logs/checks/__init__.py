"""One file per kind of evidence in text and dumps. `diagnose/order.py` says in which order they are tried."""
