"""What the layers hand each other: values, formats, monoids, formulas, the domain, plans and parameter blocks."""
