"""Questions that people ask of a log, answered as plain values. Nothing here draws anything."""
