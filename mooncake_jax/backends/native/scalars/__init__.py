"""What each elementwise primitive does to one element, or to a vector of them."""
