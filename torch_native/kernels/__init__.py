"""Device code: collectives (`loads`, `algebra`, `merges`, `stores`), and the bodies that are made of them."""
