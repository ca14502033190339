"""Events folded into run state, and what follows from that state. No I/O and no clock."""
