"""`holdlight watch`: presentation only, over `views`."""
