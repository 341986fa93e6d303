"""A plan runs one operator on arguments of given layouts. It is made once, and applied to every such call."""
