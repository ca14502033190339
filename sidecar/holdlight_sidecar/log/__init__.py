"""The append-only event log: the only code that knows the tables."""
