"""Device code: primitives, the collectives that are made of those, and a folder for each body."""
