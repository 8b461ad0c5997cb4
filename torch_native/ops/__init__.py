"""One thin module per family of ops: arguments in, problem out."""
