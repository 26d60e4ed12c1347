"""Other products' chat protocols. Each `*_form.py` turns `parts.py` into one of them, and does no I/O."""
