"""The ops. Each is declared once, with `drop_in`."""
