"""From Dynamo's graph to islands, and the Python that calls them."""
