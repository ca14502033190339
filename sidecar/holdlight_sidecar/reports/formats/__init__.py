"""Each module renders a `Document` in one format."""
