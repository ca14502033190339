"""One module for each numbered page."""
