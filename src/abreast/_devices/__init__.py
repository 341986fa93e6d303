"""The two ways to hold the parts, behind one interface of collectives."""
