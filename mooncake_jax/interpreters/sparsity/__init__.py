"""Which results can depend on which inputs, element by element, and how few passes then give a whole Jacobian."""
